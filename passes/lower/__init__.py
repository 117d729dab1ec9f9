"""Lowers kernel ops to the launch level of a back end."""
