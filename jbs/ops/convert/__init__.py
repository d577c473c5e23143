"""Conversions between dense and block-sparse matrices, and transposition."""
