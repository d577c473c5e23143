"""Fused attention under a sparse mask."""
