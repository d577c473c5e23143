"""Cuts long segments into pieces, so that work is balanced by entries and every sum still has a fixed order.

A segment is a range of positions: a row of a CSR matrix, or an embedding bag. It is long if it has more than `SIZE`.
A long segment is cut at each multiple of `SIZE`. Piece `p` thus begins at position `p * SIZE`, and belongs to the
segment that holds that position, so no list of pieces is needed. What lies before the first cut is the segment's head.

One launch reduces each piece to a partial result. The segment's own program then reads its head and those results.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import to_accumulator


@triton.jit
def cut(start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The end of each segment's head, and the range of its pieces. A short segment is all head."""
    is_long = end - start > SIZE
    first, last = tl.cdiv(start, SIZE), tl.cdiv(end, SIZE)
    return tl.where(is_long, first * SIZE, end), tl.where(is_long, first, 0), tl.where(is_long, last, 0)


@triton.jit
def piece_range(piece: tl.tensor, start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The positions of a piece, given those of the segment in which it begins. It is empty if that one is short."""
    first = piece * SIZE
    is_used = (end - start > SIZE) & (start <= first) & (first < end)
    return first, tl.where(is_used, tl.minimum(first + SIZE, end), first)


@triton.jit
def combine(acc: tl.tensor, values: tl.tensor, is_valid: tl.tensor, MAXIMUM: tl.constexpr) -> tl.tensor:
    """The sum or, with NaN above all, the maximum. Values that are not valid must be 0."""
    if MAXIMUM:
        acc = tl.where(is_valid & ((values > acc) | (values != values)), values, acc)
    else:
        acc += values
    return acc


@triton.jit
def add_partials(
    acc: tl.tensor,
    partials_ptr: tl.tensor,
    mask: tl.tensor,
    pieces: tl.tuple,
    lane: tl.tensor,
    PITCH: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
    MAXIMUM: tl.constexpr = False,
) -> tl.tensor:
    """Combines `acc` with the partial results of a range of `pieces`, which `LANES` of its rows take in turn.

    `partials_ptr` is a tile of pointers into the result of piece 0, and the next piece is `PITCH` elements further.
    """
    first, last = pieces
    for step in range(0, tl.max(last - first), LANES * UNROLL):
        for turn in tl.static_range(UNROLL):
            piece = first + step + turn * LANES + lane
            partial = tl.load(partials_ptr + piece.to(tl.int64) * PITCH, mask=mask & (piece < last), other=0)
            acc = combine(acc, to_accumulator(partial), piece < last, MAXIMUM)
    return acc
