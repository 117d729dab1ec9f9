"""The passes, one to a file, each with its .rules beside it."""
