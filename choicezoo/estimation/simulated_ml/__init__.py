"""Maximum simulated likelihood for random coefficients."""
