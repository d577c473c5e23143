"""Pattern algebra on block CSR indices: union, intersection, symbolic SpGEMM, and a change of block size."""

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
    """The joint batch shape, and `[a.rows, a.columns, b.rows, b.columns]` broadcast to it."""
    xp, batch = block_csr.namespace(a, b), np.broadcast_shapes(a.rows.shape[:-1], b.rows.shape[:-1])
    return batch, [xp.broadcast_to(t, (*batch, t.shape[-1])) for t in (a.rows, a.columns, b.rows, b.columns)]


@batched(1, 1)
def union(a: BlockIndices, b: BlockIndices, grid: Pair, capacity: int | None) -> BlockIndices:
    xp, (_, coordinates) = block_csr.namespace(a, b), _coordinates(a, b)
    return block_csr.from_entries(
        xp.concatenate(coordinates[::2], -1), xp.concatenate(coordinates[1::2], -1), grid, capacity
    )


@batched(1, 1)
def intersection(a: BlockIndices, b: BlockIndices, grid: Pair, capacity: int | None) -> BlockIndices:
    slots = block_csr.find(b, a.rows, a.columns)
    return block_csr.from_entries(block_csr.take(b.rows, slots), block_csr.take(b.columns, slots), grid, capacity)


@batched(1, 1)
def product(a: BlockIndices, b: BlockIndices, grid: Pair, capacity: int | None) -> BlockIndices:
    """The pattern of the matrix product `a @ b`, which is the symbolic phase of SpGEMM."""
    inner = b.row_starts.shape[-1] - 1
    batch, coordinates = _coordinates(a, b)
    if not is_traced(a, b):
        return block_csr.from_entries(*_concrete_product(batch, coordinates, grid, inner), grid, capacity)

    # Shapes are fixed under a trace: try every pair of slots or multiply the masks, whichever is less work.
    pairs = a.rows.shape[-1] * b.rows.shape[-1]
    if pairs <= inner * sum(grid) + math.prod(grid):
        a_rows, a_columns, b_rows, b_columns = coordinates
        meet = a_columns[..., :, None] == b_rows[..., None, :]
        rows = jnp.where(meet, a_rows[..., :, None], -1).reshape((*batch, pairs))
        columns = jnp.where(meet, b_columns[..., None, :], -1).reshape((*batch, pairs))
        return block_csr.from_entries(rows, columns, grid, capacity)
    masks = [(block_csr.slot_grid(side) >= 0).astype(np.float32) for side in (a, b)]
    masks = [jnp.broadcast_to(mask, batch + mask.shape[-2:]) for mask in masks]
    return block_csr.from_mask(masks[0] @ masks[1] > 0, capacity)


def _concrete_product(
    batch: Shape, coordinates: list[IndexArray], grid: Pair, inner: int
) -> tuple[IndexArray, IndexArray]:
    """The product's coordinates, from one SciPy product in which each batch forms a block-diagonal matrix."""
    matrices = math.prod(batch)

    def diagonal(rows: IndexArray, columns: IndexArray, height: int, width: int) -> scipy.sparse.csr_array:
        rows, columns = (table.reshape(matrices, table.shape[-1]) for table in (rows, columns))
        used = np.nonzero(rows >= 0)
        where = (used[0] * height + rows[used], used[0] * width + columns[used])
        return scipy.sparse.csr_array((np.ones(len(used[0]), bool), where), (matrices * height, matrices * width))

    left, right = (
        diagonal(coordinates[0], coordinates[1], grid[0], inner),
        diagonal(coordinates[2], coordinates[3], inner, grid[1]),
    )
    rows, columns = (left @ right).tocoo().coords  # in order of rows, and so of matrices
    matrix = rows // max(grid[0], 1)
    slot = np.arange(len(matrix)) - np.searchsorted(matrix, matrix)
    listed = np.full((2, matrices, slot.max(initial=-1) + 1), -1, np.int32)
    listed[:, matrix, slot] = rows - matrix * grid[0], columns - matrix * grid[1]
    listed = listed.reshape((2, *batch, listed.shape[-1]))
    return listed[0], listed[1]


def flattened(*coordinates: IndexArray, axes: int) -> tuple[IndexArray, IndexArray]:
    """Broadcasts two coordinate arrays together, and flattens their last `axes` axes into one."""
    xp = block_csr.namespace(coordinates)
    first, second = (
        x.reshape((*x.shape[:-axes], math.prod(x.shape[-axes:]))) for x in xp.broadcast_arrays(*coordinates)
    )
    return first, second


@batched(1)
def reblocked(a: BlockIndices, shape: Pair, old: Pair, new: Pair) -> tuple[IndexArray, IndexArray]:
    """The coordinates of the blocks of shape `new` that overlap each `old` block. Some repeat, or lie off the grid."""
    xp = block_csr.namespace(a)

    def overlapping(index: IndexArray, length: int, old: int, new: int) -> IndexArray:
        index = xp.asarray(index)[..., None]
        return index * old // new + block_csr.arange_like(index, -(-min(old, length) // new))

    rows, columns = map(overlapping, (a.rows, a.columns), shape, old, new)
    return flattened(rows[..., :, None], columns[..., None, :], axes=3)


def overlaid(a: BlockIndices, axes: list[int]) -> tuple[IndexArray, IndexArray]:
    """Concatenates the block coordinates of all the matrices along the batch axes `axes`, which then have size 1."""
    xp, batch = block_csr.namespace(a), a.rows.shape[:-1]
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(batch))
    count = math.prod(batch[axis] for axis in axes) * a.rows.shape[-1]
    trailing = range(len(batch) - len(axes), len(batch))
    rows, columns = (xp.moveaxis(xp.asarray(x), axes, trailing).reshape((*kept, count)) for x in (a.rows, a.columns))
    return rows, columns
