"""Loads, products and stores of one head's vector for each lane, and the score of an edge.

Such a vector is a tuple of chunks, `CONFIG.block_k` wide for q and k and `CONFIG.block_n` wide for v. All the threads
of a lane repeat the arithmetic on its score, so narrow chunks, which need fewer threads, save instructions.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.scores import evaluate, read_arrays, scaled, score_function
from jbs_kernels.attention.tiles import TileCoords
from jbs_kernels.common import access
from jbs_kernels.common.access import nan_if_overflowed
from jbs_kernels.common.lanes import (
    Lanes,
    across_lanes,
    partial_pointer,
    row_pointer,
)

# The eviction policy that leaves the L2 cache to the rows that are gathered.
USED_ONCE = tl.constexpr("evict_first")


@triton.jit
def issue_loads() -> None:
    """Keeps the loads before it in flight together. To save registers, ptxas would otherwise wait for each in turn."""
    tl.debug_barrier()


@triton.jit
def zero_head(lanes: Lanes, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    chunks: tl.tuple = ()
    for _ in tl.static_range(0, SIZE, WIDTH):
        chunks = chunks + (tl.zeros((lanes.row.shape[0], WIDTH), tl.float32),)
    return chunks


@triton.jit
def load_chunks(first_ptr: tl.tensor, is_read: tl.tensor, SIZE: tl.constexpr, EVICTION: tl.constexpr = "") -> tl.tuple:
    """Loads a vector in its own dtype, given the pointers to its first chunk."""
    WIDTH: tl.constexpr = first_ptr.shape[1]
    chunks: tl.tuple = ()
    for start in tl.static_range(0, SIZE, WIDTH):
        is_inside = start + tl.arange(0, WIDTH)[None, :] < SIZE
        chunks = chunks + (tl.load(first_ptr + start, mask=is_read & is_inside, other=0, eviction_policy=EVICTION),)
    return chunks


@triton.jit
def load_head(
    tokens: tl.tuple,
    WHICH: tl.constexpr,
    lanes: Lanes,
    token: tl.tensor,
    is_read: tl.tensor,
    SPEC: tl.constexpr,
    WIDTH: tl.constexpr,
    EVICTION: tl.constexpr = "",
) -> tl.tuple:
    first_ptr = row_pointer(tokens[WHICH], SPEC.tokens[WHICH], lanes.batch, token, tl.arange(0, WIDTH)[None, :])
    return load_chunks(first_ptr, is_read, SPEC.head_dims[WHICH], EVICTION)


@triton.jit
def store_head(
    chunks: tl.tuple,
    WHICH: tl.constexpr,
    out_ptr: tl.tensor,
    overflow_ptr: tl.tensor,
    lanes: Lanes,
    SIZE: tl.constexpr,
    SPEC: tl.constexpr,
    LEVEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Sums the lanes of each row, and stores them in one of the results or, above level 0, of the partial results."""
    WIDTH: tl.constexpr = chunks[0].shape[1]
    if LEVEL > 0:
        out_ptr = partial_pointer(out_ptr, lanes, lanes.item, SPEC.tree.heights[LEVEL], SIZE)
    else:
        out_ptr = row_pointer(out_ptr, SPEC.results[WHICH], lanes.batch, lanes.item)
    for n in tl.static_range(len(chunks)):
        dims, total = n * WIDTH + tl.arange(0, WIDTH)[None, :], across_lanes(chunks[n], CONFIG)
        if LEVEL == 0:
            total = nan_if_overflowed(total, overflow_ptr, lanes.batch)
        if WIDTH == 1 and out_ptr.dtype.element_ty == tl.float32:
            access.store_unconverted(out_ptr + dims, total, lanes.writes)
        else:
            tl.store(out_ptr + dims, total, mask=lanes.writes & (dims < SIZE), eviction_policy=USED_ONCE)


@triton.jit
def dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    products = a[0].to(tl.float32) * b[0].to(tl.float32)
    for n in tl.static_range(1, len(a)):
        products = tl.fma(a[n].to(tl.float32), b[n].to(tl.float32), products)
    return tl.sum(products, 1, keep_dims=True)


@triton.jit
def add_scaled(acc: tl.tuple, chunks: tl.tuple, factor: tl.tensor) -> tl.tuple:
    sums: tl.tuple = ()
    for n in tl.static_range(len(acc)):
        sums = sums + (acc[n] + chunks[n].to(tl.float32) * factor,)
    return sums


@triton.jit
def unless_hidden(chunks: tl.tuple, score: tl.tensor) -> tl.tuple:
    return [tl.where(score == float("-inf"), 0.0, chunk.to(tl.float32)) for chunk in chunks]


@triton.jit
def edge_score(
    q: tl.tuple, k: tl.tuple, functions: tl.tuple, place: tl.tuple, is_valid: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """(0 the score, 1 any derivative of the score function, 2 whether dropout keeps the weight) of an edge.

    `place` is its `(batch, query, key)`. The score is -inf where there is no edge.
    """
    batch, query, key = place
    coords = TileCoords(batch, batch, query, key, query, key, (query, -key))
    outputs = score_function(dot(q, k), read_arrays(SPEC.score, functions[0], coords), coords, SPEC)
    is_kept = True if SPEC.dropout is None else evaluate(SPEC.dropout, functions[1], coords)
    return tl.where(is_valid, scaled(outputs[0], SPEC), float("-inf")), outputs[1:], is_kept
