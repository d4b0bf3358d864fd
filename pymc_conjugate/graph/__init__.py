"""Reads a PyMC model into factors and links; the only layer that knows PyTensor's Ops."""
