"""Kernels that quantise to MX4 (microscaled 4-bit floats) and dequantise from it."""
