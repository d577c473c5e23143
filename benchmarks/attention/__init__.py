"""Attention, beside cuDNN, FlexAttention and blksprs."""
