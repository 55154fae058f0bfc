"""Post-process sampled chains: label switching, posterior modes and the survey adjustment."""
