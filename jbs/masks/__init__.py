"""Masks: which keys each query sees, down to the single element.

`i` and `j` are positions: a query's index plus `q_offset` and a key's index, unless attention is given `q_positions` or
`kv_positions`. Data with an entry for each token is indexed by that token's own row or column. A mask's data aligns
with the leading axes of `q`, and the heads share it.
"""

from jbs.masks.kinds import blocks, causal, from_fn, from_mod, lengths, prefix, ranges, segments, tokens, window
from jbs.masks.mask import Mask

__all__ = [
    "Mask",
    "blocks",
    "causal",
    "from_fn",
    "from_mod",
    "lengths",
    "prefix",
    "ranges",
    "segments",
    "tokens",
    "window",
]
