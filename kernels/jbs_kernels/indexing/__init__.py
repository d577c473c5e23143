"""Gather and scatter kernels for single entries of block-sparse matrices."""
