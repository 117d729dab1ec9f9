"""Passes that suit any program: inlining, cleanup, and applying users' rules."""
