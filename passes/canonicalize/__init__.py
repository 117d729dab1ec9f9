"""Simplifies programs, and raises spelled-out layers to their ops."""
