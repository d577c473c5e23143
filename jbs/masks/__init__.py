"""Masks: which keys each query sees, down to the single element.

`j` is a key's index, and `i` a query's index plus `q_offset`. Per-query data is indexed by the query's
own row. A mask's data aligns with the leading axes of `q`, and the heads share it.
"""

from jbs.masks.kinds import blocks, causal, from_fn, lengths, prefix, segments, tokens, window
from jbs.masks.mask import Mask

__all__ = ["Mask", "blocks", "causal", "from_fn", "lengths", "prefix", "segments", "tokens", "window"]
