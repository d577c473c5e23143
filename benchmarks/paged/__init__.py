"""Attention over a paged KV cache, beside FlashAttention-4 and contiguous attention."""
