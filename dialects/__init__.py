"""The three dialects, from high to low: `opf` (tensor ops), `kernel` (fused ops) and `launch` (kernel launches)."""
