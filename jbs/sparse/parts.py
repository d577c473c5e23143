"""The layouts that result from splitting, merging and repeating matrices. The parts lie along the last batch axis."""

import math

import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.base.sharding import batched
from jbs.sparse import block_csr, patterns
from jbs.sparse.block_csr import IndexArray
from jbs.sparse.layout import Layout


def _resized(shape: Pair, axis: int, length: int) -> Pair:
    return (length, shape[1]) if axis == -2 else (shape[0], length)


def _max_blocks(span: int, step: int, block: int) -> int:
    """The most blocks that `span` entries can touch, if they start at a multiple of `step`."""
    return -(-(block - math.gcd(step, block) + span) // block) if span else 0


def _touched(begin: IndexArray, end: IndexArray, block: int, count: int) -> IndexArray:
    """`[..., count]`: the indices of the blocks that each range of entries overlaps, padded with -1."""
    begin, end = begin[..., None], end[..., None]
    blocks = begin // block + block_csr.arange_like(begin, count)
    return block_csr.namespace(blocks).where((begin < end) & (blocks <= (end - 1) // block), blocks, -1)


def _extents(block_indices: IndexArray, block: int, length: int) -> tuple[IndexArray, IndexArray]:
    """The range of entries `(begin, end)` that each block row or block column covers. It is empty for unused slots."""
    xp = block_csr.namespace(block_indices)
    return xp.maximum(block_indices, 0) * block, xp.minimum((block_indices + 1) * block, length)


def merged(layout: Layout, axis: int, parts: int) -> Layout:
    """The layout of the parts concatenated along `axis`, -2 or -1. A last batch axis of size 1 broadcasts."""
    xp, length, block = block_csr.namespace(layout), layout.shape[axis], layout.block[axis]
    shape = _resized(layout.shape, axis, checks.count(f"the result's size along axis {axis}", length * parts))
    coordinates = [xp.asarray(block_indices)[..., None] for block_indices in layout.coordinates]
    count = _max_blocks(min(block, length), length if parts > 1 else block, block)
    checks.count("the number of blocks to merge", parts * layout.capacity * count)
    begin, end = _extents(coordinates[axis][..., 0], block, length)
    origin = xp.swapaxes(block_csr.arange_like(begin, parts), -1, -2) * length
    coordinates[axis] = _touched(origin + begin, origin + end, block, count)
    flags = xp.asarray(layout.lost).max(-1, initial=0)
    return layout.rebuilt(*patterns.flattened(*coordinates, axes=3), shape, layout.block, flags)


@batched(1)
def stretched(layout: Layout, axis: int, factor: int) -> Layout:
    """The layout after each row (`axis=-2`) or column is repeated `factor` times."""
    xp, length, block = block_csr.namespace(layout), layout.shape[axis], layout.block[axis]
    shape = _resized(layout.shape, axis, checks.count(f"the result's size along axis {axis}", length * factor))
    coordinates = [xp.asarray(block_indices)[..., None] for block_indices in layout.coordinates]
    count = _max_blocks(min(block, length) * factor, block, block)
    checks.count("the number of blocks in the result", layout.capacity * count)
    begin, end = _extents(coordinates[axis][..., 0], block, length)
    coordinates[axis] = _touched(begin * factor, end * factor, block, count)
    return layout.rebuilt(*patterns.flattened(*coordinates, axes=2), shape, layout.block)


def split(layout: Layout, axis: int, parts: int) -> Layout:
    """The layouts of the equal parts along `axis`, on a new last batch axis.

    Each part examines only its own range of the CSR indices, or of the CSC indices for a split of the columns.
    """
    xp, length, block = block_csr.namespace(layout), layout.shape[axis] // parts, layout.block[axis]
    indices = layout.tables if axis == -2 else block_csr.transpose(layout.tables)
    origin = np.arange(parts, dtype=np.int32) * length
    first, last = (
        block_csr.take(indices.row_starts, block_index)
        for block_index in (origin // block, -(-(origin + length) // block))
    )
    if layout.is_static:
        max_blocks = int((last - first).max(initial=0))
    else:
        max_blocks = min(layout.capacity, _max_blocks(length, length, block) * layout.grid[axis + 1])
    slots = first[..., None] + block_csr.arange_like(first[..., None], max_blocks)
    slots = xp.where(slots < last[..., None], slots, -1)
    split_axis, other_axis = (
        block_csr.take(xp.asarray(table)[..., None, :], slots) for table in (indices.rows, indices.columns)
    )
    origin = origin.reshape((1,) * (slots.ndim - 2) + (parts, 1))
    begin, end = (xp.clip(edge - origin, 0, length) for edge in _extents(split_axis, block, layout.shape[axis]))
    count = min(-(-length // block), 2 if length % block and parts > 1 else 1)
    coordinates = patterns.flattened(_touched(begin, end, block, count), other_axis[..., None], axes=2)
    shape, flags = _resized(layout.shape, axis, length), xp.asarray(layout.lost)[..., None]
    return layout.rebuilt(*(coordinates if axis == -2 else coordinates[::-1]), shape, layout.block, flags)
