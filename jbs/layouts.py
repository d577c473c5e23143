"""Constructors of common layouts: banded, random, top-k, and the targets of a scatter."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks, sharding
from jbs.base.checks import Pair, Shape
from jbs.sparse import block_csr
from jbs.sparse.block_csr import IndexArray
from jbs.sparse.layout import Block, Layout, checked_capacity, covered_shape, grid_of
from jbs.sparse.targets import from_targets

__all__ = ["banded", "from_targets", "random", "top_k"]


def banded(shape: Pair, block: Block, below: int, above: int) -> Layout:
    """A static layout of the diagonal blocks, with `below` block diagonals under them and `above` over them.

    Example:
        >>> jbs.layouts.banded((48, 48), 16, below=1, above=0).to_mask().astype(int)
        array([[1, 0, 0],
               [1, 1, 0],
               [0, 1, 1]])
    """
    shape, block = checks.matrix_shape(shape), checks.block_shape(block)
    grid = grid_of(shape, block)
    diagonal = np.arange(grid[0])
    first = np.maximum(diagonal - checks.count("below", below), 0)
    lengths = np.maximum(np.minimum(diagonal + checks.count("above", above) + 1, grid[1]) - first, 0)
    total = checks.count("the number of blocks in the band", int(lengths.sum()))
    columns = np.arange(total) + np.repeat(first - (lengths.cumsum() - lengths), lengths)
    rows = np.repeat(diagonal, lengths)
    return Layout.from_entries(rows.astype(np.int32), columns.astype(np.int32), shape, block, None)


def random(
    key: jax.Array,
    shape: Pair,
    block: Block,
    density: float,
    *,
    batch_shape: Shape = (),
    capacity: int | None = None,
) -> Layout:
    """A layout with exactly `round(density * blocks)` blocks in each matrix, chosen uniformly.

    Args:
        key: A PRNG key. A traced key needs `capacity`, and gives the same pattern as a concrete one.
        shape: `(M, N)`.
        block: An int or `(bm, bn)`.
        density: The share of blocks to store, a Python number from 0 to 1.
        batch_shape: Each matrix along these axes gets a pattern of its own.
        capacity: The most blocks that one matrix may store. Makes the layout dynamic.

    Example:
        >>> jbs.layouts.random(jax.random.key(0), (1024, 1024), 64, density=0.25)
        Layout(shape=(1024, 1024), block=(64, 64), nnz=64)
    """
    shape, block = checks.matrix_shape(shape), checks.block_shape(block)
    capacity = checked_capacity("key", key, capacity)
    if not isinstance(batch_shape, tuple | list):
        raise TypeError(f"batch_shape must be a tuple of ints, got {batch_shape!r}")
    batch_shape = tuple(checks.count("batch_shape", size) for size in batch_shape)
    if checks.is_traced(density):
        raise TypeError("density sets the number of blocks, so it must be a Python number, not a traced value")
    if not 0 <= density <= 1:
        raise ValueError(f"density must be from 0 to 1, got {density}")
    grid = grid_of(shape, block)
    stored = checks.count("the number of stored blocks", round(float(density) * math.prod(grid)))
    with checks.keeping_concrete(key):
        rows, columns = _sample(key, grid, stored, batch_shape)
    return Layout.from_entries(rows, columns, shape, block, capacity)


def _sample(key: jax.Array, grid: Pair, stored: int, batch_shape: Shape) -> tuple[IndexArray, IndexArray]:
    """Draws `stored` distinct block coordinates for each matrix, in time and memory that scale with `stored`.

    JAX draws the random numbers. If they are concrete, NumPy selects among them, which is several times faster.
    """
    xp, blocks, draws = block_csr.namespace(key), math.prod(grid), stored + stored // 8 + 256
    if blocks > 32 * draws:
        # A draw repeats an earlier one less than one time in 32, so the chance of too few distinct draws is under
        # 2^-200.
        rows, columns = map(xp.asarray, _coordinates(key, (*batch_shape, draws), grid))
        order, is_first = block_csr.sort_entries(rows, columns)
        earliest = xp.sort(xp.where(is_first, order, draws), axis=-1)[..., :stored]
        return block_csr.take(rows, earliest), block_csr.take(columns, earliest)
    if stored == 0:
        return (np.zeros((*batch_shape, 0), np.int32),) * 2
    priorities = xp.asarray(jax.random.bits(key, (*batch_shape, blocks), np.uint32))
    threshold = (jnp.sort(priorities) if xp is jnp else np.partition(priorities, stored - 1))[..., stored - 1 : stored]
    cells, _ = block_csr.select(priorities <= threshold, stored if xp is jnp else None)
    return xp.divmod(cells[..., :stored], grid[1])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _coordinates(key: jax.Array, shape: Shape, grid: Pair) -> list[jax.Array]:
    keys = jax.random.split(key)
    return [jax.random.randint(part, shape, 0, size, np.int32) for part, size in zip(keys, grid, strict=True)]


def top_k(scores: ArrayLike, k: int, block: Block, *, shape: Pair | None = None, per_row: bool = True) -> Layout:
    """The dynamic layout of the blocks with the highest scores.

    A score of -inf is never picked, NaN counts as +inf, and ties go to the lower index.

    Args:
        scores: `[..., block rows, block columns]`.
        k: How many blocks to pick in each block row or, without `per_row`, in each matrix.
        block: An int or `(bm, bn)`.
        shape: `(M, N)`. By default, the grid times the block.
        per_row: Whether to pick `k` blocks in each block row, or `k` in the whole matrix.

    Example:
        >>> scores = jnp.array([[0.1, 0.7, 0.2], [0.5, -jnp.inf, 0.5]])
        >>> jbs.layouts.top_k(scores, 1, 16).to_mask().astype(int)
        Array([[0, 1, 0],
               [1, 0, 0]], dtype=int32)
    """
    values, block = jax.lax.stop_gradient(jnp.asarray(scores)), checks.block_shape(block)
    shape = covered_shape("scores", values.shape, block, shape)
    *batch, height, width = values.shape
    if not per_row:
        values = values.reshape((*batch, height * width))
    if jnp.issubdtype(values.dtype, jnp.floating):
        # `lax.top_k` would rank -0.0 below 0.0, and would rank NaNs by their sign.
        values = jnp.where(values == 0, 0, jnp.where(jnp.isnan(values), jnp.inf, values))
    index = sharding.top_k(values, min(checks.count("k", k), values.shape[-1]))
    index = jnp.where(jnp.isneginf(jnp.take_along_axis(values, index, -1, mode="promise_in_bounds")), -1, index)
    if per_row:
        return Layout.from_indices(index, block, shape=shape)
    return Layout.from_entries(*jnp.divmod(index, max(width, 1)), shape, block, index.shape[-1])
