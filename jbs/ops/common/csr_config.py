"""Tile sizes for the kernels that go entry by entry. They were measured on an H100, on graphs and on a stencil."""

import dataclasses

import jax

from jbs.base.checks import Pair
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
# This many numbers fill the 32 bytes that a gather moves in any case.
_MAX_PACKED = 8
# The most that one entry gathers for all the matrices of a tile: 16 bytes for each thread of a warp.
_WARP_BYTES = 512
# The entries in a piece of a long row in graph attention, whose partial results are larger.
_ATTENTION_PIECE = 128
# The mean number of entries up to which finding a row costs about as much as reading it.
_SHORT_ROW = 10
# Up to this size each thread holds a whole key, as suits GAT, if the values are wider.
_NARROW_KEY = 4
# How many bytes a pass of a scatter writes, and the number of passes beyond which reading the indices costs too much.
_SCATTERED_BYTES, _MAX_PASSES = 20 * 2**20, 16


@dataclasses.dataclass(frozen=True)
class CsrConfig(LaunchConfig):
    """A program reduces `block_m` rows into `block_n` columns, and `lanes` rows of its tile share each of them."""

    block_m: int
    block_n: int
    lanes: int
    unroll: int  # the loads that a thread keeps in flight
    piece: int  # the entries in a piece of a long row
    packed: int = 1  # the matrices that share a tile


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphConfig(CsrConfig):
    """Graph attention's tiles hold whole heads: `block_k` columns for q and k, and `block_n` for v."""

    block_k: int


@dataclasses.dataclass(frozen=True)
class CsrSddmmConfig(LaunchConfig):
    """A program computes `block_m` entries, `block_k` terms at a time."""

    block_m: int
    block_k: int
    unroll: int
    num_splits: int  # split-K


def for_rows(a: Operand, dense: jax.Array | None, interleaved: int = 1) -> CsrConfig:
    """The config for the rows of `a`, times any `dense` matrix. The values of `interleaved` matrices lie together.

    Narrow slices of the dense matrix stay in the L2 cache, but `a` is read again for each. So if the slices are too
    large in any case, they are made wider.
    """
    width, itemsize = (1, a.data.dtype.itemsize) if dense is None else (dense.shape[-1], dense.dtype.itemsize)
    slice_bytes = CACHE_LINE if a.shape[1] * CACHE_LINE <= _CACHED_BYTES else 2 * CACHE_LINE
    block_n = power_of_2(width, 1, slice_bytes // itemsize)
    packed = _packed(interleaved, _packed_bytes(a) // (block_n * itemsize)) if width <= block_n else 1
    threads, length = packed * _threads_in_a_row(block_n, itemsize), a.slots_per_row * a.block[1]
    if threads >= 8:
        return CsrConfig(64 // threads, block_n, 1, unroll=4, piece=_PIECES[1], packed=packed, num_warps=2)
    lanes, unroll = power_of_2(length / 4, 1, 32 // threads), 4
    if dense is not None and length > 8:  # With gathers, idle loads cost less than a second turn of the loop.
        lanes, unroll = (lanes, 8) if itemsize == 8 else (min(2 * lanes, 32 // threads), 4)
    return CsrConfig(128 // (threads * lanes), block_n, lanes, unroll, _PIECES[0], packed, num_warps=4)


def for_pieces(rows: CsrConfig, itemsize: int) -> CsrConfig:
    """The config for the pieces of long rows, each of which gets a whole warp."""
    lanes = 32 // (rows.packed * _threads_in_a_row(rows.block_n, itemsize))
    return dataclasses.replace(
        rows, block_m=4, lanes=lanes, unroll=8 if lanes == 32 and itemsize < 8 else 4, num_warps=4
    )


def for_attention(
    edges: Operand, head_dims: Pair, itemsize: int, heads: int, backward: bool
) -> tuple[CsrConfig, CsrConfig]:
    """The configs of graph attention for rows and for pieces, where `heads` consecutive matrices share their edges."""
    size, is_short = power_of_2(max(head_dims), 1, 1024), _has_short_rows(edges)
    is_narrow = head_dims[0] <= _NARROW_KEY < head_dims[1]
    chunks = 1
    if (is_short or is_narrow) and size * itemsize >= CACHE_LINE:
        chunks = 4 if is_short and size * itemsize >= _WARP_BYTES else 2
    block_n = min(size // chunks, _WARP_BYTES // itemsize)
    threads, chunks = _threads_in_a_row(block_n, itemsize), size // block_n

    if _packed_bytes(edges) == _WARP_BYTES and (is_narrow or backward):  # A narrow key or the statistics are gathered.
        packed = _WARP_BYTES // (size * itemsize)
    else:
        packed = min(_packed_bytes(edges), 2 * CACHE_LINE) // (size * itemsize * (1 if is_narrow else 2))
    packed = _packed(heads, packed)
    rows, unroll = 32 // (threads * packed), 2 if backward and chunks == 1 else max(4 // chunks, 1)
    lanes, block_k = 1 if is_short else min(rows, max(rows // 2, 2)), 1 if is_narrow else block_n
    config = GraphConfig(rows // lanes, block_n, lanes, unroll, _ATTENTION_PIECE, packed, block_k=block_k, num_warps=1)
    return config, dataclasses.replace(config, block_m=1, lanes=rows)


def _has_short_rows(a: Operand) -> bool:
    return a.slots_per_row * a.block[1] <= _SHORT_ROW


def _packed_bytes(a: Operand) -> int:
    """How much an entry should gather of the dense rows of several matrices, if it also gathers a number from each.

    Those numbers cost as much for one matrix as for several. But fewer matrices leave more of their rows in the L2
    cache, and leave a warp room for more rows of `a`, which pays if those are short.
    """
    if a.shape[1] * CACHE_LINE <= _CACHED_BYTES:
        return CACHE_LINE
    return 2 * CACHE_LINE if _has_short_rows(a) else _WARP_BYTES


def _packed(matrices: int, most: int) -> int:
    return power_of_2(matrices, 1, max(min(most, _MAX_PACKED), 1))


def scatter_passes(blocks: jax.Array) -> int:
    """A GPU reads a sector before it writes a part of one, so single entries go to one cached range at a time."""
    passes = -(-blocks.size * blocks.dtype.itemsize // _SCATTERED_BYTES)
    return passes if blocks.size == len(blocks) and passes <= _MAX_PASSES else 1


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
