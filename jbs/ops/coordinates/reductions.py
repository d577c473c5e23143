"""BlockSparse's `sum` and `diagonal`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.sharding import batched
from jbs.core import backends
from jbs.core.operand import Operand, sum_dtype
from jbs.ops.indexing.api import scatter
from jbs.ops.rowwise.operations import row_sums
from jbs.sparse import block_csr, padding, patterns
from jbs.sparse.array import BlockSparse, checked
from jbs.sparse.layout import Layout


def total(x: BlockSparse, axis: int | Sequence[int] | None, keepdims: bool) -> jax.Array | BlockSparse:
    """Implements `x.sum(axis)`."""
    checks.arithmetic("x", checked("x", x).dtype)
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = sorted(checks.axis_from_end(one, x.ndim) for one in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must name each axis once, got {axis}")
    blocks = x.blocks if jnp.issubdtype(x.dtype, jnp.inexact) else x.blocks.astype(jnp.sum(x.blocks[..., :0]).dtype)
    batch_axes = tuple(one + 2 for one in axes if one < -2)
    if len(batch_axes) == len(axes):
        return _over_matrices(BlockSparse(blocks, x.layout), batch_axes, keepdims)
    if axes[-2:] == [-2, -1]:
        sums = _over_entries(blocks, x.layout).sum([one - 2 for one in batch_axes], keepdims=True).astype(blocks.dtype)
        if (flags := padding.overflow(sums.shape[:-2], x.layout)) is not None:
            sums = padding.poison(sums, flags | jnp.zeros_like(sums[..., 0, 0], np.int32))  # sharded as the sums are
    else:
        sums = row_sums(backends.choice(), Operand(blocks, x.layout, transposed=axes[-1] == -2), batch_axes)
        sums = sums.mT if axes[-1] == -2 else sums
    return sums if keepdims else sums.squeeze(axes)


@batched(3, 1, gives=2)
def _over_entries(blocks: jax.Array, layout: Layout) -> jax.Array:
    return padding.clean(blocks, layout).sum((-3, -2, -1), sum_dtype(blocks.dtype))[..., None, None]


def _over_matrices(x: BlockSparse, axes: tuple[int, ...], keepdims: bool) -> BlockSparse:
    """The sum over some batch axes, counted from the last of those, on the union of the patterns."""
    dtype, rank = x.dtype, x.ndim - 2
    layout = x.layout.reshape_batch((1,) * (rank - len(x.layout.batch_shape)) + x.layout.batch_shape)
    blocks = x.blocks.astype(sum_dtype(dtype))
    for axis in axes:
        if layout.batch_shape[axis] == 1:
            blocks = padding.clean(blocks, layout).sum(axis - 3, keepdims=True)
        else:
            index = BlockSparse(jnp.zeros_like(blocks, np.int32), layout)
            blocks, layout = scatter(BlockSparse(blocks, index.layout), index, axis - 2, _union(layout, rank + axis))
    if not keepdims:
        kept = [axis for axis in range(-rank, 0) if axis not in axes]
        blocks = blocks.squeeze([axis - 3 for axis in axes])
        layout = layout.reshape_batch(tuple(layout.batch_shape[axis] for axis in kept))
    if layout.is_static and set(layout.batch_shape) == {1}:
        layout = layout.reshape_batch(())
    return BlockSparse(blocks.astype(dtype), layout)


def _union(layout: Layout, axis: int) -> Layout:
    flags = block_csr.namespace(layout).asarray(layout.lost).max(axis, keepdims=True, initial=0)
    return layout.rebuilt(*patterns.overlaid(layout.tables, [axis]), layout.shape, layout.block, flags)


def diagonal(x: BlockSparse, offset: int) -> jax.Array:
    """Implements `x.diagonal(offset)`."""
    height, width = checked("x", x).layout.shape
    if checks.is_traced(offset) or not isinstance(offset, int | np.integer):
        raise TypeError(f"offset must be a Python int, got {offset!r}")
    top, left = max(-int(offset), 0), max(int(offset), 0)
    return _diagonal(x.blocks, x.layout.sealed(), top, left, max(min(height - top, width - left), 0))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
@batched(3, 1)
def _diagonal(blocks: jax.Array, layout: Layout, top: int, left: int, length: int) -> jax.Array:
    (bm, bn), batch = layout.block, blocks.shape[:-3]
    flags = padding.overflow(batch, layout)
    if not (length and blocks.size):
        return padding.poison(jnp.zeros((*batch, length), blocks.dtype), flags)
    rows, columns = (first + jnp.arange(length, dtype=np.int32) for first in (top, left))
    slots = padding.with_rank(block_csr.find(layout.tables, rows // bm, columns // bn), len(batch) + 1)

    @functools.partial(jnp.vectorize, signature="(c,m,n),(d)->(d)")
    def read(blocks: jax.Array, slots: jax.Array) -> jax.Array:
        entries = blocks.at[slots, rows % bm, columns % bn]
        return entries.get(mode="fill", fill_value=0, wrap_negative_indices=False)

    return padding.poison(read(blocks, slots), flags)
