"""Distributions with the interface of SciPy's frozen ones."""
