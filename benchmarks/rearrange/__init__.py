"""Tiling, repeating, splitting, merging and changes of layout."""
