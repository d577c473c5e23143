"""Moves between dense and block-sparse forms, and transposes. Each is the gradient of another."""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbs import backends, checks, padding
from jbs.array import BlockSparse, checked, checked_layout
from jbs.backends.operand import Operand, dense_result, joint_batch, sparse_result
from jbs.checks import Pair
from jbs.layout import Block, Layout, checked_capacity, grid_of
from jbs.ops.operation import Operation, Wanted, after_summing, apply, summed_axes
from jbs.sharding import batched


def to_sparse(dense: ArrayLike, layout: Layout) -> BlockSparse:
    """Keeps the blocks of a `[..., M, N]` array that `layout` names. Batch axes broadcast; any dtype.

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
    """Stores the blocks of a `[..., M, N]` array that hold anything but zero. NaN counts.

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
    if dense.dtype in checks.FLOATS:  # By the bits without the sign: a comparison may flush subnormals to 0.
        dense = dense.view(f"uint{8 * dense.dtype.itemsize}") << 1
    *batch, height, width = dense.shape
    rows, columns = grid_of((height, width), block)
    edges = [(0, 0)] * len(batch) + [(0, -height % block[0]), (0, -width % block[1])]
    return jnp.pad(dense.astype(bool), edges).reshape((*batch, rows, block[0], columns, block[1])).any((-3, -1))


def transpose(x: BlockSparse) -> BlockSparse:
    """Swaps the last two axes. The result is on `x.layout.T`; any dtype.

    Example:
        >>> jbs.transpose(jbs.from_dense(jnp.ones((16, 64)), (16, 32)))
        BlockSparse(float32[64, 16], block=(32, 16), nnz=2)
    """
    x = checked("x", x)
    layout = x.layout.T
    return BlockSparse(apply(Transpose(backends.choice()), Operand(x.blocks, x.layout), Operand(None, layout)), layout)


class ToSparse(Operation):
    """The blocks of a dense operand that the layout of a second one names."""

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        source, out = operands
        return sparse_result(joint_batch(source, out), out.pattern, source.data.dtype).data

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        source, out = operands[0], Operand(self.result(*operands), operands[1].layout)
        if source.data.size == 0:
            return padding.clean(jnp.zeros(out.data.shape, out.data.dtype), out.pattern)
        return routines.to_sparse(source, out)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[1].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        summed = summed_axes(wanted[0] or (), cotangent.shape[:-3])
        zero = Operand(jnp.zeros((1, 1), cotangent.dtype))
        return [apply(ToDense(self.backend, summed), Operand(cotangent, residuals), zero), None]


@dataclasses.dataclass(frozen=True)
class ToDense(Operation):
    """A sparse operand made dense with a 1 x 1 fill value, and summed over some batch axes."""

    summed: tuple[int, ...] = ()

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        x = operands[0]
        return dense_result(after_summing(joint_batch(*operands), self.summed), x.shape, x.data.dtype).data

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        x, fill, out = *operands, Operand(self.result(*operands))
        if x.data.size == 0 or 0 in joint_batch(x):
            return padding.poison(
                jnp.broadcast_to(fill.data, out.data.shape), padding.overflow(out.data_batch, x.layout)
            )
        return routines.to_dense(x, fill, out)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[0].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        layout, blocks, fill = residuals, None, None
        if wanted[0] is not None:
            blocks = apply(ToSparse(self.backend), Operand(cotangent), Operand(None, layout))
            blocks = jnp.broadcast_to(blocks, jnp.broadcast_shapes(wanted[0], blocks.shape[:-3]) + blocks.shape[-3:])
        if wanted[1] is not None:
            zeros = Operand(jnp.zeros((layout.capacity, *layout.block), bool), layout)
            absent = apply(ToDense(self.backend), zeros, Operand(jnp.ones((1, 1), bool)))
            fill = jnp.where(absent, cotangent, 0).sum((-2, -1), keepdims=True)
            fill = padding.poison(fill, padding.overflow(fill.shape[:-2], layout))
        return [blocks, fill]


class Transpose(ToSparse):
    """The blocks of a sparse operand's transpose, whose layout a second operand holds."""

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        return routines.transpose(operands[0], Operand(self.result(*operands), operands[1].layout))

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[0].layout, operands[1].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        layout, transposed = residuals
        return [apply(self, Operand(cotangent, transposed), Operand(None, layout)), None]
