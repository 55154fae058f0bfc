"""Estimate group effects and their standard deviations, around the estimator of any model."""
