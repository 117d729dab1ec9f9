"""The GEMM for up to 16 rows, whose time is that of streaming the weights, and its latency."""
