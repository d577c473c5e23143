"""Softmax, reductions and broadcasts along the rows of a block-sparse matrix."""
