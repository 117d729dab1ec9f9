"""The NumPy interpreter: the CPU target, and the reference that everything is held to."""
