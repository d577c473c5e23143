"""Attention with programmed scores and masks, beside FlexAttention, Tokamax, FlashAttention-4 and cuDNN."""
