"""Encoders, which learn their state from the training data and apply it to new data."""
