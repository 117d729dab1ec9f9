"""The three levels of IR: `opf` (tensor ops), `kernel` (fused ops) and `launch` (CUDA)."""
