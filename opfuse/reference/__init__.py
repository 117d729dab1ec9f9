"""The NumPy interpreter. It is the CPU target, and the reference against which results are checked."""
