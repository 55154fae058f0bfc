"""Declare the priors and the observed variable of a PyMC model. This package never samples."""
