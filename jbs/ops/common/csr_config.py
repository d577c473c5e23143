"""Tile sizes for the kernels that go entry by entry. They were measured on an H100, on graphs and on a stencil."""

import dataclasses

import jax

from jbs.core.operand import Operand
from jbs.launch.config import CACHE_LINE, LaunchConfig, power_of_2

# The entries in a piece of a long row, for a narrow result and for a wide one.
_PIECES = 256, 64
# How many pieces of one level make a piece of the next.
_FAN_IN = 128
# How many bytes of a dense matrix stay in the L2 cache while a sparse one streams past.
_CACHED_BYTES = 2**25
# Each split of an SDDMM stores a partial result for every entry.
_MAX_SPLITS = 4


@dataclasses.dataclass(frozen=True)
class CsrConfig(LaunchConfig):
    """A program reduces `block_m` rows into `block_n` columns, and `lanes` rows of its tile share each of them."""

    block_m: int
    block_n: int
    lanes: int
    unroll: int  # the loads that a thread keeps in flight
    piece: int  # the entries in a piece of a long row


@dataclasses.dataclass(frozen=True)
class CsrSddmmConfig(LaunchConfig):
    """A program computes `block_m` entries, `block_k` terms at a time."""

    block_m: int
    block_k: int
    unroll: int
    num_splits: int  # split-K


def for_rows(a: Operand, dense: jax.Array | None) -> CsrConfig:
    """The config for the rows of `a`, times any `dense` matrix.

    Narrow slices of the dense matrix stay in the L2 cache, but `a` is read again for each. So if the slices are too
    large in any case, they are made wider.
    """
    width, itemsize = (1, a.data.dtype.itemsize) if dense is None else (dense.shape[-1], dense.dtype.itemsize)
    slice_bytes = CACHE_LINE if a.shape[1] * CACHE_LINE <= _CACHED_BYTES else 2 * CACHE_LINE
    block_n = power_of_2(width, 1, slice_bytes // itemsize)
    threads, length = _threads_in_a_row(block_n, itemsize), a.slots_per_row * a.block[1]
    if threads >= 8:
        return CsrConfig(64 // threads, block_n, lanes=1, unroll=4, piece=_PIECES[1], num_warps=2)
    lanes, unroll = power_of_2(length / 4, 1, 32 // threads), 4
    if dense is not None and length > 8:  # With gathers, idle loads cost less than a second turn of the loop.
        lanes, unroll = (lanes, 8) if itemsize == 8 else (min(2 * lanes, 32 // threads), 4)
    return CsrConfig(128 // (threads * lanes), block_n, lanes, unroll, piece=_PIECES[0], num_warps=4)


def for_pieces(rows: CsrConfig, itemsize: int) -> CsrConfig:
    """The config for the pieces of long rows, each of which gets a whole warp."""
    lanes = 32 // _threads_in_a_row(rows.block_n, itemsize)
    return dataclasses.replace(
        rows, block_m=4, lanes=lanes, unroll=8 if lanes == 32 and itemsize < 8 else 4, num_warps=4
    )


def _threads_in_a_row(block_n: int, itemsize: int) -> int:
    """How many threads share one row of a tile, with 16 bytes each."""
    return max(block_n * itemsize // 16, 1)


def piece_sizes(a: Operand, config: CsrConfig) -> tuple[int, ...]:
    """The size of the pieces at each level that the longest possible row needs: in blocks, and then in pieces."""
    layout = a.pattern
    longest = min(layout.capacity, a.oriented(layout.grid)[1])
    if layout.facts is not None:
        longest = min(longest, a.oriented(layout.facts.longest)[0])
    sizes: list[int] = []
    size = max(config.piece // a.block[1], 1)
    while longest > size * (config.lanes if sizes else 1):  # A row's lanes share its partial results.
        sizes.append(size)
        longest, size = -(-longest // size), _FAN_IN
    return tuple(sizes)


def for_sddmm(b: Operand, out: Operand) -> CsrSddmmConfig:
    """The config for `a @ b.T`. Split-K pays if a slice of `b` fits the L2 cache, and the whole does not."""
    itemsize = b.data.dtype.itemsize
    block_k = power_of_2(b.shape[1], 1, CACHE_LINE // itemsize)
    steps, slice_bytes = -(-b.shape[1] // block_k), b.shape[0] * CACHE_LINE
    is_split = slice_bytes <= _CACHED_BYTES < slice_bytes * steps and out.pattern.capacity >= 2 * b.shape[0]
    num_splits = min(steps, _MAX_SPLITS) if is_split else 1
    unroll = min(-(-steps // num_splits), 4)
    block_m = 128 // _threads_in_a_row(block_k, itemsize) * (2 if unroll > 2 else 4)
    return CsrSddmmConfig(block_m, block_k, unroll, num_splits, num_warps=4)
