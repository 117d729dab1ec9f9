"""Translates other dialects to `opf`."""
