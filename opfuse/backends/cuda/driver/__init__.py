"""Compiles, loads and launches CUDA kernels. It alone uses CuPy and the driver, and imports them on demand."""
