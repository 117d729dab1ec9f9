"""Scatters that combine the updates of one element: sums, products and extremes."""
