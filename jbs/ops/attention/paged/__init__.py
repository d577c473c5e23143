"""Attention over a paged KV cache, for inference. It runs attention's own kernels, with a paged key/value loader."""
