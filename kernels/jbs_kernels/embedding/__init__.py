"""Embedding bags: lookups in many tables at once, and sums of gradients by row."""
