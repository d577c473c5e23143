"""Softmax, reductions and broadcasts along rows."""
