"""The layouts of a matrix's parts, and of the matrix that parts make up. The parts lie along the last batch axis."""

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


def _most_blocks(span: int, step: int, block: int) -> int:
    """The most blocks that `span` entries can touch, if they start at a multiple of `step`."""
    return -(-(block - math.gcd(step, block) + span) // block) if span else 0


def _touched(begin: IndexArray, end: IndexArray, block: int, count: int) -> IndexArray:
    """`[..., count]`: the blocks that each range of entries touches, then -1."""
    begin, end = begin[..., None], end[..., None]
    blocks = begin // block + block_csr.arange_like(begin, count)
    return block_csr.namespace(blocks).where((begin < end) & (blocks <= (end - 1) // block), blocks, -1)


def _extents(lines: IndexArray, block: int, length: int) -> tuple[IndexArray, IndexArray]:
    """The first entry of each block row or column, and the one after its last. Unused slots cover none."""
    xp = block_csr.namespace(lines)
    return xp.maximum(lines, 0) * block, xp.minimum((lines + 1) * block, length)


def merged(layout: Layout, axis: int, parts: int) -> Layout:
    """The parts laid end to end along `axis`, -2 or -1. If the last batch axis has size 1, they are all alike."""
    xp, length, block = block_csr.namespace(layout), layout.shape[axis], layout.block[axis]
    shape = _resized(layout.shape, axis, checks.count(f"the result's size along axis {axis}", length * parts))
    lists = [xp.asarray(lines)[..., None] for lines in layout.coordinates]
    count = _most_blocks(min(block, length), length if parts > 1 else block, block)
    checks.count("the number of blocks to merge", parts * layout.capacity * count)
    begin, end = _extents(lists[axis][..., 0], block, length)
    origin = xp.swapaxes(block_csr.arange_like(begin, parts), -1, -2) * length
    lists[axis] = _touched(origin + begin, origin + end, block, count)
    flags = xp.asarray(layout.lost).max(-1, initial=0)
    return layout.rebuilt(*patterns.flattened(*lists, axes=3), shape, layout.block, flags)


@batched(1)
def stretched(layout: Layout, axis: int, factor: int) -> Layout:
    """Each row (`axis=-2`) or column repeated `factor` times."""
    xp, length, block = block_csr.namespace(layout), layout.shape[axis], layout.block[axis]
    shape = _resized(layout.shape, axis, checks.count(f"the result's size along axis {axis}", length * factor))
    lists = [xp.asarray(lines)[..., None] for lines in layout.coordinates]
    count = _most_blocks(min(block, length) * factor, block, block)
    checks.count("the number of blocks in the result", layout.capacity * count)
    begin, end = _extents(lists[axis][..., 0], block, length)
    lists[axis] = _touched(begin * factor, end * factor, block, count)
    return layout.rebuilt(*patterns.flattened(*lists, axes=2), shape, layout.block)


def split(layout: Layout, axis: int, parts: int) -> Layout:
    """The equal parts along `axis`, on a new last batch axis. Each looks only at its own run of blocks."""
    xp, length, block = block_csr.namespace(layout), layout.shape[axis] // parts, layout.block[axis]
    lined = layout.tables if axis == -2 else block_csr.transpose(layout.tables)
    origin = np.arange(parts, dtype=np.int32) * length
    first, last = (block_csr.take(lined.row_starts, line) for line in (origin // block, -(-(origin + length) // block)))
    if layout.is_static:
        room = int((last - first).max(initial=0))
    else:
        room = min(layout.capacity, _most_blocks(length, length, block) * layout.grid[axis + 1])
    slots = first[..., None] + block_csr.arange_like(first[..., None], room)
    slots = xp.where(slots < last[..., None], slots, -1)
    lines, others = (block_csr.take(xp.asarray(table)[..., None, :], slots) for table in (lined.rows, lined.columns))
    origin = origin.reshape((1,) * (slots.ndim - 2) + (parts, 1))
    begin, end = (xp.clip(edge - origin, 0, length) for edge in _extents(lines, block, layout.shape[axis]))
    count = min(-(-length // block), 2 if length % block and parts > 1 else 1)
    lists = patterns.flattened(_touched(begin, end, block, count), others[..., None], axes=2)
    shape, flags = _resized(layout.shape, axis, length), xp.asarray(layout.lost)[..., None]
    return layout.rebuilt(*(lists if axis == -2 else lists[::-1]), shape, layout.block, flags)
