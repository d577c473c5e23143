"""Attention to the keys that each token selects, beside fla and dense attention."""
