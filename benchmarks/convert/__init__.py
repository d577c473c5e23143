"""Conversions between dense and block-sparse matrices, and transposes."""
