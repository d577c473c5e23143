"""Whole language models, trained and served, each beside the same model in plain JAX."""
