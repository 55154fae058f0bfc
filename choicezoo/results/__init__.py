"""The result objects that users hold: posterior fits, point estimates and cross-checks."""
