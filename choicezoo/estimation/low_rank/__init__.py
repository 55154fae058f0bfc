"""Variational EM for a mixed logit whose covariance is diagonal plus low rank."""
