"""`exp` and `block_norms`. They are plain JAX on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.base.sharding import batched
from jbs.ops.elementwise.operators import map_stored
from jbs.sparse import block_csr, padding, patterns
from jbs.sparse.array import BlockSparse, checked
from jbs.sparse.layout import Block, Layout, grid_of


def exp(x: BlockSparse) -> BlockSparse:
    """The exponential of the stored entries. Absent entries stay absent: they do not become 1.

    Example:
        >>> x = jbs.to_sparse(jnp.zeros((32, 32)), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> jbs.to_dense(jbs.exp(x))[0, 15:17]
        Array([1., 0.], dtype=float32)
    """
    return map_stored(x, jnp.exp)


def block_norms(x: BlockSparse | ArrayLike, block: Block | None = None) -> jax.Array:
    """The Frobenius norm of each block, as a dense `[..., block rows, block columns]` array. Sums are in float32.

    An absent block gives 0. Where the norm is 0 so is its gradient, which makes it safe as a penalty.

    Args:
        x: `[..., M, N]`, dense or sparse, in float32, bfloat16 or float16.
        block: An int or `(bm, bn)`. By default, that of a sparse `x`.

    Example:
        >>> jbs.block_norms(jnp.eye(32), 16)
        Array([[4., 0.],
               [0., 4.]], dtype=float32)
    """
    if isinstance(x, BlockSparse):
        checks.floating("x", checked("x", x).dtype)
        return _sparse_norms(x, x.layout.block if block is None else checks.block_shape(block))
    dense = checks.dense_array("x", x, min_ndim=2)
    checks.floating("x", dense.dtype)
    if block is None:
        raise TypeError("x is dense, so block is required: an int or (bm, bn)")
    return _dense_norms(dense, checks.block_shape(block))


def _sums_of_squares(matrices: jax.Array, block: Pair) -> jax.Array:
    """The sum of squares in each block of dense matrices."""
    *batch, height, width = matrices.shape
    rows, columns = grid_of((height, width), block)
    pad_widths = [(0, 0)] * len(batch) + [(0, -height % block[0]), (0, -width % block[1])]
    squares = jnp.square(jnp.pad(matrices, pad_widths).astype(jnp.float32))
    return squares.reshape((*batch, rows, block[0], columns, block[1])).sum((-3, -1))


def _safe_sqrt(squares: jax.Array, dtype: np.dtype) -> jax.Array:
    """A square root whose gradient at 0 is 0."""
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares))).astype(dtype)


@functools.partial(jax.jit, static_argnums=1)
@batched(2, gives=2)
def _dense_norms(dense: jax.Array, block: Pair) -> jax.Array:
    return _safe_sqrt(_sums_of_squares(dense, block), dense.dtype)


@functools.partial(jax.jit, static_argnums=1)
@batched(3, gives=2)
def _sparse_norms(x: BlockSparse, block: Pair) -> jax.Array:
    """Sums the squares in pieces that lie within one block of both sizes, then scatters the norms onto the grid."""
    layout, rank = x.layout, x.blocks.ndim
    piece = min(block[0], layout.block[0]), min(block[1], layout.block[1])
    pieces = _sums_of_squares(padding.clean(x.blocks, layout), piece)  # [..., capacity, piece rows, piece columns]
    if piece != block and pieces.size:
        pieces, layout = _coarsened(pieces, layout, block)
    rows, columns = (
        padding.with_rank(block_index, rank - 2)[..., None] * count
        + padding.with_rank(np.arange(count, dtype=np.int32), rank - 1)
        for block_index, count in zip(layout.coordinates, pieces.shape[-2:], strict=True)
    )
    grid = grid_of(layout.shape, block)

    @functools.partial(jnp.vectorize, signature="(n,r),(n,c),(n,r,c)->(h,w)")
    def scatter(rows: jax.Array, columns: jax.Array, values: jax.Array) -> jax.Array:
        cells = jnp.zeros(grid, values.dtype).at[rows[:, :, None], columns[:, None, :]]
        return cells.add(values, mode="drop", wrap_negative_indices=False)

    norms = (
        scatter(rows, columns, _safe_sqrt(pieces, x.dtype))
        if 0 not in grid
        else jnp.zeros(x.shape[:-2] + grid, x.dtype)
    )
    return padding.poison(norms, padding.overflow(x.shape[:-2], x.layout))


def _coarsened(pieces: jax.Array, layout: Layout, block: Pair) -> tuple[jax.Array, Layout]:
    """Sums the pieces of each requested block, where that is larger than the layout's along some axis.

    It gathers the pieces, so that the sum has a fixed order. Returns the sums and their coarser layout.
    """
    coarse = layout.with_block((max(block[0], layout.block[0]), max(block[1], layout.block[1])))
    slots = block_csr.find(layout.tables, *patterns.reblocked(coarse.tables, layout.shape, coarse.block, layout.block))
    slots = padding.with_rank(slots, pieces.ndim - 2)[..., None, None]
    found = jnp.where(slots >= 0, jnp.take_along_axis(pieces, slots, axis=-3, mode="clip"), 0)
    count = slots.shape[-3] // max(coarse.capacity, 1)
    return found.reshape((*pieces.shape[:-3], coarse.capacity, count, *pieces.shape[-2:])).sum(-3), coarse
