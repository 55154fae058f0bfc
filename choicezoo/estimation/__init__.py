"""Point estimators, on NumPy arrays."""
