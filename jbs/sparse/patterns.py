"""Block patterns made from others, on their tables: union, intersection, product, and another block size."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jbs.base.checks import Pair, Shape, is_traced
from jbs.base.sharding import batched
from jbs.sparse import block_csr
from jbs.sparse.block_csr import BlockIndices, IndexArray

type Builder = Callable[[BlockIndices, BlockIndices, Pair, int | None], BlockIndices]


def _coordinates(a: BlockIndices, b: BlockIndices) -> tuple[Shape, list[IndexArray]]:
    """The joint batch shape, and over it the rows and columns of `a`, then those of `b`."""
    xp, batch = block_csr.namespace(a, b), np.broadcast_shapes(a.rows.shape[:-1], b.rows.shape[:-1])
    return batch, [xp.broadcast_to(t, (*batch, t.shape[-1])) for t in (a.rows, a.columns, b.rows, b.columns)]


@batched(1, 1)
def union(a: BlockIndices, b: BlockIndices, grid: Pair, capacity: int | None) -> BlockIndices:
    xp, (_, lists) = block_csr.namespace(a, b), _coordinates(a, b)
    return block_csr.from_entries(xp.concatenate(lists[::2], -1), xp.concatenate(lists[1::2], -1), grid, capacity)


@batched(1, 1)
def intersection(a: BlockIndices, b: BlockIndices, grid: Pair, capacity: int | None) -> BlockIndices:
    slots = block_csr.find(b, a.rows, a.columns)
    return block_csr.from_entries(block_csr.take(b.rows, slots), block_csr.take(b.columns, slots), grid, capacity)


@batched(1, 1)
def product(a: BlockIndices, b: BlockIndices, grid: Pair, capacity: int | None) -> BlockIndices:
    inner = b.row_starts.shape[-1] - 1
    batch, lists = _coordinates(a, b)
    if not is_traced(a, b):
        return block_csr.from_entries(*_concrete_product(batch, lists, grid, inner), grid, capacity)

    # Shapes are fixed under a trace: try every pair of slots or multiply the masks, whichever is less.
    pairs = a.rows.shape[-1] * b.rows.shape[-1]
    if pairs <= inner * sum(grid) + math.prod(grid):
        a_rows, a_columns, b_rows, b_columns = lists
        meet = a_columns[..., :, None] == b_rows[..., None, :]
        rows = jnp.where(meet, a_rows[..., :, None], -1).reshape((*batch, pairs))
        columns = jnp.where(meet, b_columns[..., None, :], -1).reshape((*batch, pairs))
        return block_csr.from_entries(rows, columns, grid, capacity)
    masks = [(block_csr.slot_grid(side) >= 0).astype(np.float32) for side in (a, b)]
    masks = [jnp.broadcast_to(mask, batch + mask.shape[-2:]) for mask in masks]
    return block_csr.from_mask(masks[0] @ masks[1] > 0, capacity)


def _concrete_product(batch: Shape, lists: list[IndexArray], grid: Pair, inner: int) -> tuple[IndexArray, IndexArray]:
    """The product's coordinates, from one sparse product with the matrices along a diagonal."""
    matrices = math.prod(batch)

    def diagonal(rows: IndexArray, columns: IndexArray, height: int, width: int) -> scipy.sparse.csr_array:
        rows, columns = (table.reshape(matrices, table.shape[-1]) for table in (rows, columns))
        used = np.nonzero(rows >= 0)
        where = (used[0] * height + rows[used], used[0] * width + columns[used])
        return scipy.sparse.csr_array((np.ones(len(used[0]), bool), where), (matrices * height, matrices * width))

    left, right = diagonal(lists[0], lists[1], grid[0], inner), diagonal(lists[2], lists[3], inner, grid[1])
    rows, columns = (left @ right).tocoo().coords  # in order of rows, and so of matrices
    matrix = rows // max(grid[0], 1)
    slot = np.arange(len(matrix)) - np.searchsorted(matrix, matrix)
    listed = np.full((2, matrices, slot.max(initial=-1) + 1), -1, np.int32)
    listed[:, matrix, slot] = rows - matrix * grid[0], columns - matrix * grid[1]
    listed = listed.reshape((2, *batch, listed.shape[-1]))
    return listed[0], listed[1]


def flattened(*lists: IndexArray, axes: int) -> tuple[IndexArray, IndexArray]:
    """Two lists broadcast together, with their last `axes` axes made one."""
    xp = block_csr.namespace(lists)
    first, second = (x.reshape((*x.shape[:-axes], math.prod(x.shape[-axes:]))) for x in xp.broadcast_arrays(*lists))
    return first, second


@batched(1)
def reblocked(a: BlockIndices, shape: Pair, old: Pair, new: Pair) -> tuple[IndexArray, IndexArray]:
    """The rows and columns of the `new` blocks that overlap each `old` one. Some repeat, or lie off the grid."""
    xp = block_csr.namespace(a)

    def lines(index: IndexArray, length: int, old: int, new: int) -> IndexArray:
        index = xp.asarray(index)[..., None]
        return index * old // new + block_csr.arange_like(index, -(-min(old, length) // new))

    rows, columns = map(lines, (a.rows, a.columns), shape, old, new)
    return flattened(rows[..., :, None], columns[..., None, :], axes=3)


def overlaid(a: BlockIndices, axes: list[int]) -> tuple[IndexArray, IndexArray]:
    """The rows and columns of all the matrices along some batch axes, which are left with size 1."""
    xp, batch = block_csr.namespace(a), a.rows.shape[:-1]
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(batch))
    count = math.prod(batch[axis] for axis in axes) * a.rows.shape[-1]
    beside = range(len(batch) - len(axes), len(batch))
    rows, columns = (xp.moveaxis(xp.asarray(x), axes, beside).reshape((*kept, count)) for x in (a.rows, a.columns))
    return rows, columns
