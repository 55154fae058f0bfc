"""Sample a PyMC model by NUTS or by a Laplace approximation, and return a DataTree."""
