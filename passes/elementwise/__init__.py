"""Fuses the remaining ops into `kernel.map` and `kernel.reduce`."""
