"""Gather and scatter of single entries along any axis of a block-sparse array."""
