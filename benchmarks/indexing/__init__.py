"""Gather, scatter, and the layouts that scatters need."""
