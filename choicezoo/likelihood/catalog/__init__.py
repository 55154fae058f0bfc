"""A factorized likelihood of picks from one catalog, for tastes with shared deviations."""
