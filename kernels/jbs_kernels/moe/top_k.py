"""The top-k of short rows, such as a router's scores, by taking the maximum `K` times."""

import triton
import triton.language as tl

_TAKEN = tl.constexpr(-(2**31))


@triton.jit
def router_top_k_kernel(
    scores_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Stores the columns of each row's `K` greatest float32 scores in order. Ties go to the lower column."""
    rows = tl.program_id(0).to(tl.int64) * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[:, None]
    columns = tl.arange(0, CONFIG.block_n)[None, :]
    scores = tl.load(scores_ptr + rows * COLUMNS + columns, (rows < ROWS) & (columns < COLUMNS), 0.0)
    bits = tl.where(scores == scores, scores, float("inf")).to(tl.int32, bitcast=True)
    # Integers that are ordered as `lax.top_k` orders the floats, and are all greater than `_TAKEN`.
    keys = tl.where(columns < COLUMNS, bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN)
    for rank in range(K):
        best = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), columns, COLUMNS), 1, keep_dims=True)
        tl.store(out_ptr + rows * K + rank, best, rows < ROWS)
        keys = tl.where(columns == best, _TAKEN, keys)
