"""The ops as Numba kernels for CPUs."""
