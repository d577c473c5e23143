"""Packing and unpacking MX4."""
