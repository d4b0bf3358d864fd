"""The mathematics of each conjugate family, on arrays alone."""
