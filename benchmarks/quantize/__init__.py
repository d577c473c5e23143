"""Conversions to and from MX4."""
