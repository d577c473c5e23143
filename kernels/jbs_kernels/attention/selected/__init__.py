"""Kernels for attention to the keys that each token selects, and for choosing those keys.

A selection is one token's list of keys, for one key head. Selections are numbered by batch entry, key head and token.
The query heads that share a selection are neighbouring rows of a tile.
"""
