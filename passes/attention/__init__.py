"""Turns attention, as an op or spelled out, into `kernel.attention`."""
