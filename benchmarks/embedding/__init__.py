"""Embedding bags and MX4."""
