"""Embedding bags and their optimizer step, beside plain JAX and PyTorch."""
