"""Compiling, arrays and launches. This is the only package that uses CuPy, and it imports it on demand."""
