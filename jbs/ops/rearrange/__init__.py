"""Tile, repeat, split, merge and relayout."""
