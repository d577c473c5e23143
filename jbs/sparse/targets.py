"""Builds the layout of the blocks that a gather's or scatter's indices point into."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair, Shape
from jbs.base.sharding import batched
from jbs.sparse import block_csr, padding, patterns
from jbs.sparse.array import BlockSparse, checked
from jbs.sparse.layout import Layout, checked_capacity, grid_of

# Up to this many possible targets, a block's indices are ORed into a bitset, which XLA does in one pass.
_BITS = 256


def checked_index(index: Any) -> BlockSparse:
    """Requires an integer BlockSparse."""
    if not jnp.issubdtype(checked("index", index).dtype, jnp.integer):
        raise TypeError(f"index must hold integers, got {index.dtype}")
    return index


def as_int32(blocks: jax.Array) -> jax.Array:
    """Indices as int32. Those that do not fit stay out of range."""
    if blocks.dtype == jnp.int32 or blocks.dtype.itemsize < 4:
        return blocks.astype(jnp.int32)
    return jnp.clip(blocks, max(jnp.iinfo(blocks.dtype).min, -(2**31)), 2**31 - 1).astype(jnp.int32)


def wrapped(index: jax.Array, size: int) -> jax.Array:
    """Wraps negative int32 indices, so that all are from 0 to `size - 1`. Those out of range become -1."""
    index = jnp.where(index < 0, index + size, index)
    return jnp.where((index >= 0) & (index < size), index, -1)


def from_targets(index: BlockSparse, axis: int, shape: Shape, *, capacity: int | None = None) -> Layout:
    """The layout of the blocks that `scatter` would write to, or `gather` would read, in the block size of `index`.

    Args:
        index: Integers. Negative ones count from the end, and those out of range are ignored.
        axis: The axis that the indices select along.
        shape: The shape of the array that is indexed. Its rows and columns must match those of `index`, except along
            `axis`. Its batch axes may be left out, unless `axis` is one of them.
        capacity: The most blocks that one matrix may store. Makes the layout dynamic.

    Example:
        >>> index = jbs.to_sparse(jnp.full((32, 32), 40), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> jbs.layouts.from_targets(index, -1, (32, 48)).to_mask().astype(int)
        array([[0, 0, 1],
               [0, 0, 1]])
    """
    axis = checks.axis_from_end(axis, checked_index(index).ndim)
    if not isinstance(shape, tuple | list) or len(shape) < max(-axis, 2):
        raise ValueError(f"shape must be the shape of the array aimed at, with axis {axis} among them, got {shape!r}")
    shape = tuple(checks.count("shape", size) for size in shape)
    capacity, rank = checked_capacity("index", index, capacity), max(len(shape), index.ndim)
    index_sizes, target_sizes = ([1] * (rank - len(sizes)) + list(sizes) for sizes in (index.shape, shape))
    index_sizes[axis] = target_sizes[axis]
    if index_sizes[-2:] != target_sizes[-2:]:
        raise ValueError(f"shape must match index's shape {index.shape} but for axis {axis}, got {shape}")
    checks.broadcast_batches(index=tuple(index_sizes[:-2]), shape=tuple(target_sizes[:-2]))
    if capacity is None:
        index.layout.require_whole("index's layout")

    with checks.keeping_concrete(index):
        source = index.layout.reshape_batch(
            (1,) * (index.ndim - 2 - len(index.layout.batch_shape)) + index.layout.batch_shape
        )
        build = _across_batch if axis < -2 else _within_matrix
        layout = build(index.blocks, source, axis, shape, capacity)
        if source.is_static or layout.is_static:
            return layout
        flags = source.lost
        return layout.flagged(flags.max(axis + 2, keepdims=True, initial=0) if axis < -2 else flags)


def _bins(blocks: jax.Array, layout: Layout, size: int, step: int) -> jax.Array:
    """`[..., capacity, entries]`: the bin that each index falls in, where a bin is `step` consecutive positions.

    Padding, and an index that is out of range, gives a value that is not a valid bin.
    """
    index = as_int32(blocks)
    bins = (wrapped(index, size) if size % step else index + (index >> 31 & size)) >> (step.bit_length() - 1)
    if padding.has_padding(layout):
        bins = jnp.where(padding.is_stored(layout, blocks.ndim), bins, -1)
    return jax.lax.collapse(bins, -2)


def _bitset(parts: list[jax.Array], count: int) -> jax.Array:
    """`[..., words]`: a bitset of `count` bins, with a bit set for each bin that occurs in any of `parts`."""

    def word(first: int) -> jax.Array:
        bits = [jnp.int32(1) << (bins - first) for bins in parts]  # XLA gives 0 unless the shift is from 0 to 31.
        return jnp.bitwise_or.reduce(functools.reduce(jnp.bitwise_or, bits), axis=-1)

    return jnp.stack([word(first) for first in range(0, count, 32)], -1)


def _unpack_bitset(words: jax.Array, count: int) -> jax.Array:
    """Unpacks a bitset into `count` booleans."""
    return jnp.repeat(words, 32, -1)[..., :count] >> (block_csr.arange_like(words, count) & 31) & 1 != 0


@functools.partial(jax.jit, static_argnums=(2, 3))
def _targets(blocks: jax.Array, layout: Layout, size: int, step: int) -> jax.Array:
    """`[..., capacity, n]`: the bins of size `step` that each block points into. They may repeat, and -1 is none."""
    count, bins = -(-size // step), _bins(blocks, layout, size, step)
    if not 0 < count <= min(_BITS, bins.shape[-1]):
        return jnp.where((bins >= 0) & (bins < count), bins, -1)
    return jnp.where(_unpack_bitset(_bitset([bins], count), count), block_csr.arange_like(bins, count), -1)


def _max_blocks_along(layout: Layout, axis: int) -> int:
    """The most blocks that one block row (`axis=-1`) or block column can store."""
    if layout.is_static:
        return int(np.diff(layout.tables.row_starts if axis == -1 else layout.tables.column_starts).max(initial=0))
    return min(layout.capacity, layout.grid[axis])


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _mask_from_bitsets(blocks: jax.Array, layout: Layout, axis: int, size: int, longest: int) -> jax.Array:
    """The block mask of the targets, from the OR of the bitsets of the blocks in each block row or block column."""
    count = -(-size // layout.block[axis])
    # ORing four quarters elementwise first leaves fewer threads to combine in each reduction. The same trick doubles
    # the time of `_targets`.
    words = _bitset(jnp.split(_bins(blocks, layout, size, layout.block[axis]), 4, -1), count)
    starts = layout.tables.row_starts if axis == -1 else layout.tables.column_starts
    slots = starts[..., :-1, None] + block_csr.arange_like(starts[..., None], longest)
    slots = block_csr.namespace(slots).where(slots < starts[..., 1:, None], slots, -1)
    if axis == -2:
        slots = block_csr.take(layout.tables.column_slots[..., None, :], slots)
    slots = padding.with_rank(slots, words.ndim)[..., None]
    found = jnp.take_along_axis(words[..., None, :, :], slots, axis=-2, mode="clip")
    return jnp.moveaxis(
        _unpack_bitset(jnp.bitwise_or.reduce(jnp.where(slots >= 0, found, 0), axis=-2), count), -1, axis
    )


@functools.partial(jax.jit, static_argnums=2)
def _marked(rows: jax.Array, columns: jax.Array, grid: Pair) -> jax.Array:
    """`[..., *grid]`, true at each of the `[..., n]` coordinates that is on the grid."""

    @functools.partial(jnp.vectorize, signature="(n),(n)->(r,c)")
    def mark(rows: jax.Array, columns: jax.Array) -> jax.Array:
        return jnp.zeros(grid, bool).at[rows, columns].set(True, mode="drop", wrap_negative_indices=False)

    return mark(rows, columns)


@batched(3, 1)
def _within_matrix(blocks: jax.Array, source: Layout, axis: int, shape: Shape, capacity: int | None) -> Layout:
    """`from_targets` for an index that selects rows or columns."""
    matrix, block = checks.matrix_shape(shape[-2:]), source.block
    longest, segments = _max_blocks_along(source, axis), source.grid[-3 - axis]
    has_few_bins = 0 < matrix[axis] <= _BITS * block[axis] and not source.has_small_blocks
    if has_few_bins and 0 < longest * segments <= 16 * source.capacity:
        mask = _mask_from_bitsets(blocks, source, axis, matrix[axis], longest)
        return Layout.from_mask(mask, block, shape=matrix, capacity=capacity)
    coordinates = [jnp.asarray(block_indices)[..., None] for block_indices in source.coordinates]
    coordinates[axis] = _targets(blocks, source, matrix[axis], block[axis])
    rows, columns = jnp.broadcast_arrays(*coordinates)
    rows, columns, grid = jax.lax.collapse(rows, -2), jax.lax.collapse(columns, -2), grid_of(matrix, block)
    if not 0 < math.prod(grid) <= min(16 * rows.shape[-1], checks.MAX_EXTENT):  # A mask would outgrow the index.
        return Layout.from_entries(rows, columns, matrix, block, capacity)
    return Layout.from_mask(_marked(rows, columns, grid), block, shape=matrix, capacity=capacity)


@batched(3, 1)
def _across_batch(blocks: jax.Array, source: Layout, axis: int, shape: Shape, capacity: int | None) -> Layout:
    """`from_targets` for an index along a batch axis.

    It takes the union of the index's patterns along that axis, and marks which of those blocks each target receives.
    """
    batch_axis, size = axis + 2 + len(source.batch_shape), shape[axis]
    union = source.rebuilt(*patterns.overlaid(source.tables, [batch_axis]), source.shape, source.block, np.int32(0))
    union_slots = jnp.asarray(block_csr.find(union.tables, *source.coordinates))[..., None]
    coordinates = jnp.broadcast_arrays(_targets(blocks, source, size, 1), union_slots)
    matrices, union_slots = (jax.lax.collapse(jnp.moveaxis(x, batch_axis, -3), -3) for x in coordinates)
    if size * union.capacity == 0:
        is_hit = jnp.zeros((*union_slots.shape[:-1], size, union.capacity), bool)
    else:
        is_hit = _marked(matrices, union_slots, (size, union.capacity))
    rows = jnp.where(jnp.moveaxis(is_hit, -2, batch_axis), union.tables.rows, -1)
    return Layout.from_entries(rows, union.tables.columns, source.shape, source.block, capacity)
