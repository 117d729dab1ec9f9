"""The CUDA kernel families, a folder for each."""
