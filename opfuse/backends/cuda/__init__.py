"""CUDA: the kernels, the code generated for regions, and the choice of variant for each call."""
