"""The kernel families. Each plans its dispatches in Python, and has its kernels in WGSL files beside that."""
