"""EM for hierarchical models, with a Laplace approximation for each person as the E-step."""
