"""Conversions between dense and block-sparse arrays, and the block-sparse transpose."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.base.sharding import batched
from jbs.core import backends
from jbs.core.operand import Operand
from jbs.core.operation import apply
from jbs.ops.convert.operations import ToDense, ToSparse, Transpose
from jbs.sparse.array import BlockSparse, checked, checked_layout
from jbs.sparse.layout import Block, Layout, checked_capacity, grid_of


def to_sparse(dense: ArrayLike, layout: Layout) -> BlockSparse:
    """Keeps the blocks of a `[..., M, N]` array that `layout` stores.

    The array may have any dtype. Its batch axes broadcast against those of the layout.

    Example:
        >>> jbs.to_sparse(jnp.ones((3, 40, 40)), jbs.layouts.banded((40, 40), 16, 0, 0))
        BlockSparse(float32[3, 40, 40], block=(16, 16), nnz=3)
    """
    array, layout = checks.dense_array("dense", dense, min_ndim=2), checked_layout("layout", layout)
    if array.shape[-2:] != layout.shape:
        raise ValueError(f"dense must end in the layout's shape {layout.shape}, got shape {array.shape}")
    checks.broadcast_batches(dense=array.shape[:-2], layout=layout.batch_shape)
    return BlockSparse(apply(ToSparse(backends.choice()), Operand(array), Operand(None, layout)), layout)


def to_dense(x: BlockSparse, fill_value: ArrayLike = 0) -> jax.Array:
    """The dense `[..., M, N]` array, with the scalar `fill_value` in the absent blocks.

    Example:
        >>> x = jbs.to_sparse(jnp.ones((32, 32)), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> jbs.to_dense(x, -jnp.inf)[0, 15:17]
        Array([  1., -inf], dtype=float32)
    """
    x = checked("x", x)
    fill = _checked_fill(fill_value, x.dtype)
    return apply(ToDense(backends.choice()), Operand(x.blocks, x.layout), Operand(fill.reshape(1, 1)))


def _checked_fill(value: ArrayLike, dtype: np.dtype) -> jax.Array:
    """The scalar `value` in `dtype`. If that is an integer or bool dtype, a concrete value must fit it exactly."""
    is_concrete = isinstance(value, ArrayLike) and not checks.is_traced(value)
    if is_concrete and np.ndim(value) == 0 and not jnp.issubdtype(dtype, jnp.inexact):
        given = np.asarray(value).item()
        try:
            value = np.array(int(given.real), dtype)
        except (OverflowError, ValueError):  # out of range, infinite or NaN
            value = np.zeros((), dtype)
        if value.item() != given:
            raise ValueError(f"fill_value must fit x's dtype {dtype}, got {given}; use x.astype")
    fill = checks.dense_array("fill_value", value)
    if jnp.iscomplexobj(fill) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"fill_value is complex, and x's dtype {dtype} would lose its imaginary part")
    if fill.ndim:
        raise ValueError(f"fill_value must be a scalar, got shape {fill.shape}")
    return fill.astype(dtype)


def from_dense(dense: ArrayLike, block: Block, *, capacity: int | None = None) -> BlockSparse:
    """Stores the blocks of a `[..., M, N]` array that have a nonzero entry. NaN counts as nonzero.

    Args:
        dense: An array of any dtype. A traced one needs `capacity`.
        block: An int or `(bm, bn)`.
        capacity: The most blocks that one matrix may store. Makes the layout dynamic.

    Example:
        >>> jbs.from_dense(jnp.eye(64), 16)
        BlockSparse(float32[64, 64], block=(16, 16), nnz=4)
    """
    block = checks.block_shape(block)
    with checks.keeping_concrete(dense):
        array = checks.dense_array("dense", dense, min_ndim=2)
        mask = _nonzero_blocks(jax.lax.stop_gradient(array), block)
    capacity = checked_capacity("dense", mask, capacity)
    return to_sparse(
        array, Layout.from_mask(mask, block, shape=checks.matrix_shape(array.shape[-2:]), capacity=capacity)
    )


@functools.partial(jax.jit, static_argnums=1)
@batched(2, gives=2)
def _nonzero_blocks(dense: jax.Array, block: Pair) -> jax.Array:
    """The boolean block mask of the blocks that have a nonzero entry."""
    if dense.dtype in checks.FLOATS:  # Test the bits after the sign, since a comparison may flush subnormals to 0.
        dense = dense.view(f"uint{8 * dense.dtype.itemsize}") << 1
    *batch, height, width = dense.shape
    rows, columns = grid_of((height, width), block)
    pad_widths = [(0, 0)] * len(batch) + [(0, -height % block[0]), (0, -width % block[1])]
    return jnp.pad(dense.astype(bool), pad_widths).reshape((*batch, rows, block[0], columns, block[1])).any((-3, -1))


def transpose(x: BlockSparse) -> BlockSparse:
    """Swaps the last two axes of `x`, which may have any dtype. The result has the layout `x.layout.T`.

    Example:
        >>> jbs.transpose(jbs.from_dense(jnp.ones((16, 64)), (16, 32)))
        BlockSparse(float32[64, 16], block=(32, 16), nnz=2)
    """
    x = checked("x", x)
    layout = x.layout.T
    return BlockSparse(apply(Transpose(backends.choice()), Operand(x.blocks, x.layout), Operand(None, layout)), layout)
