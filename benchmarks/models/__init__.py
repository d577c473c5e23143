"""Experts, a sparse layer and a whole transformer."""
