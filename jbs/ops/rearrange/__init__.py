"""Copies between block-sparse shapes and layouts: tile, repeat, split, merge and relayout."""
