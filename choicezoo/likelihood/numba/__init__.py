"""The Numba kernels of the likelihood and its gradient, and the PyTensor Ops that wrap them."""
