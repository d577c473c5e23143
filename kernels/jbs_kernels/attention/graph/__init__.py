"""Attention under a layout of small blocks, edge by edge. `common/lanes.py` describes how it divides the rows."""
