"""Runs plans through wgpu, which nothing else imports."""
