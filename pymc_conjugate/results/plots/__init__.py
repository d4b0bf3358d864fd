"""The figures of a `Posterior` and of a `Comparison`."""
