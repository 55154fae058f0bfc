"""Compute choice probabilities and log-likelihoods from parameters and a `DesignMatrix`."""
