"""Marginals, parameters and predictives of a closed form. `questions` is the way in."""
