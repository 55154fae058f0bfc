"""Data whose choice sets are too large to enumerate, so that each task holds a sample of them."""
