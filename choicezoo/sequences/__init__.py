"""The novelty and timing submodels of repeat consumption, and simulation of entire sequences."""
