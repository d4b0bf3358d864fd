"""Finds conjugate blocks, checks them against the model and picks a route."""
