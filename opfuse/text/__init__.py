"""Parses, verifies, prints and draws the IR."""
