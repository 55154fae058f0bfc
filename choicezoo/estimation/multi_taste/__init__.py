"""Point estimators of the multi-taste model."""
