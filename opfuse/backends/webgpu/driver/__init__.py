"""Runs plans through wgpu, which no other package imports."""
