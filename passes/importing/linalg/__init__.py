"""The translation of linalg, tensor, arith and math, for import-linalg."""
