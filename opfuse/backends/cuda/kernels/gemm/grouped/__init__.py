"""Grouped products: a tile scheduler over ragged groups of rows, for the main loops and epilogues of any GEMM."""
