"""Grouped GEMM: each group of rows has a weight matrix of its own."""
