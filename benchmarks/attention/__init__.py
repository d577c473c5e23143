"""Attention, beside FlashAttention-4, cuDNN, Tokamax, FlexAttention and blksprs."""
