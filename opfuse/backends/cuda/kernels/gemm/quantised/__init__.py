"""Products whose factors are FP8, or are decoded from quantised codes by a region."""
