"""Convergence diagnostics, predictive checks and the detection of redundant components."""
