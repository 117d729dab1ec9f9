"""Parsing, verifying and printing."""
