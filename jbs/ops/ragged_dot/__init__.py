"""Grouped GEMM, as in a mixture of experts."""
