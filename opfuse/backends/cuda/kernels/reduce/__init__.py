"""Reductions along rows."""
