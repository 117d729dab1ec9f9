"""Mixtures of experts: the sort of their routing, and the permutations around their grouped products."""
