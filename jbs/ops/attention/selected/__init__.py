"""Attention to the keys that each token selects, and the choice of those keys."""
