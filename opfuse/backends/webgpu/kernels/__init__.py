"""The kernel families. Each plans its dispatches in Python, and has its kernels in a WGSL file of the same name."""
