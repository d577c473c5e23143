"""Softmax and the other operations along rows."""
