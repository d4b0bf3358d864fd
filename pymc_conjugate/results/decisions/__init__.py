"""Which arm is best, and what choosing each one loses."""
