"""Sparse matrices as lists of entries, and the sums and diagonals of those entries. They have no kernels."""
