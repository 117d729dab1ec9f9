"""Turns matrix products into `kernel.gemm`, and fuses their epilogues."""
