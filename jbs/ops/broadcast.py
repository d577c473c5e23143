"""Sums with dense values that broadcast, made only at the stored entries."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jbs import backends, checks, padding
from jbs.array import BlockSparse, checked, checked_layout
from jbs.backends.operand import Operand
from jbs.layout import Layout
from jbs.ops.operation import apply
from jbs.ops.spread import Spread


def row_add(x: BlockSparse, v: ArrayLike) -> BlockSparse:
    """Adds `v[..., i]` to the stored entries of row `i`. Batch axes broadcast.

    Example:
        >>> x = jbs.to_sparse(jnp.ones((32, 32)), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> jbs.to_dense(jbs.row_add(x, jnp.arange(32.0)))[3, 15:17]
        Array([4., 0.], dtype=float32)
    """
    return _by_row(x, v, subtracts=False)


def row_sub(x: BlockSparse, v: ArrayLike) -> BlockSparse:
    """Subtracts `v[..., i]` from the stored entries of row `i`. Batch axes broadcast."""
    return _by_row(x, v, subtracts=True)


def add_stored(x: BlockSparse, dense: ArrayLike) -> BlockSparse:
    """Adds a dense array that broadcasts against `x`, such as a bias. It is read only at the stored entries.

    Example:
        >>> x = jbs.to_sparse(jnp.ones((32, 32)), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> jbs.to_dense(jbs.add_stored(x, jnp.arange(32.0)))[3, 15:17]
        Array([16.,  0.], dtype=float32)
    """
    x, given = checked("x", x), checks.dense_array("dense", dense)
    array = padding.with_rank(given, max(given.ndim, 2))
    if not checks.broadcasts_to(array.shape[-2:], x.layout.shape):
        raise ValueError(f"dense must broadcast against x's shape {x.shape}, got shape {given.shape}")
    checks.broadcast_batches(x=x.shape[:-2], dense=array.shape[:-2])
    return _combined(Operand(x.blocks, x.layout), Operand(array), x.layout, subtracts=False)


def broadcast_add(u: ArrayLike, v: ArrayLike, layout: Layout) -> BlockSparse:
    """`u[..., i] + v[..., j]` at each stored entry `(i, j)` of `layout`. Batch axes broadcast; integers work too."""
    return _outer(u, v, layout, subtracts=False)


def broadcast_sub(u: ArrayLike, v: ArrayLike, layout: Layout) -> BlockSparse:
    """`u[..., i] - v[..., j]` at each stored entry `(i, j)` of `layout`. Batch axes broadcast; integers work too.

    Example:
        >>> places = jnp.arange(32)
        >>> jbs.to_dense(jbs.broadcast_sub(places, places, jbs.layouts.banded((32, 32), 16, 0, 0)))[20, 14:18]
        Array([0, 0, 4, 3], dtype=int32)
    """
    return _outer(u, v, layout, subtracts=True)


def _vector(name: str, value: ArrayLike, size: int, line: str) -> jax.Array:
    vector = checks.dense_array(name, value, min_ndim=1)
    if vector.shape[-1] != size:
        raise ValueError(f"{name} must be [..., {size}], a value for each {line}, got shape {vector.shape}")
    return vector


def _by_row(x: BlockSparse, v: ArrayLike, subtracts: bool) -> BlockSparse:
    vector = _vector("v", v, checked("x", x).shape[-2], "row")
    checks.broadcast_batches(x=x.shape[:-2], v=vector.shape[:-1])
    return _combined(Operand(x.blocks, x.layout), Operand(vector[..., None]), x.layout, subtracts)


def _outer(u: ArrayLike, v: ArrayLike, layout: Layout, subtracts: bool) -> BlockSparse:
    rows, columns = checked_layout("layout", layout).shape
    left, right = _vector("u", u, rows, "row"), _vector("v", v, columns, "column")
    checks.broadcast_batches(u=left.shape[:-1], v=right.shape[:-1], layout=layout.batch_shape)
    return _combined(Operand(left[..., None]), Operand(right[..., None, :]), layout, subtracts)


def _combined(a: Operand, b: Operand, layout: Layout, subtracts: bool) -> BlockSparse:
    dtype = jnp.result_type(a.data, b.data)
    if subtracts and dtype == jnp.bool_:
        raise TypeError("both sides of the subtraction are bool; convert one with astype")
    a, b = (dataclasses.replace(x, data=x.data.astype(dtype)) for x in (a, b))
    return BlockSparse(apply(Spread(backends.choice(), subtracts), a, b, Operand(None, layout)), layout)
