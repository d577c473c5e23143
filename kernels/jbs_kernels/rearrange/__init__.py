"""Copies between block-sparse matrices of other shapes or layouts."""
