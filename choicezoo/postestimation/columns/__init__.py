"""Infer from the fitted data where a column applies, and which columns are derived from it."""
