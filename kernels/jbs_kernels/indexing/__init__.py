"""Gathers and scatters of single entries."""
