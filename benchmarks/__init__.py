"""Benchmarks of opfuse against torch, cuBLAS, cuDNN and CUB. Run `python -m benchmarks --help`."""
