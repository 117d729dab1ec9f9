"""The routing of a mixture of experts: the work on each token's scores, and the counting sort of its choices."""
