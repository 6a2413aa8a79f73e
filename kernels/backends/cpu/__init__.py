"""The Numba kernels, for CPU tensors."""
