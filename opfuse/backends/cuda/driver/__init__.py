"""Compiles and launches CUDA kernels, through CuPy and the driver API."""
