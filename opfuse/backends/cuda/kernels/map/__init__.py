"""Elementwise kernels and copies."""
