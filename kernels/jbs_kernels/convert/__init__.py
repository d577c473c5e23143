"""Copies between dense and block-sparse matrices."""
