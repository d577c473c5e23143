"""Gather and scatter along any axis. Each is the gradient of the other."""

from typing import Any, Literal

import jax.numpy as jnp

from jbs.base import checks
from jbs.core import backends
from jbs.core.operand import Operand, without_axis
from jbs.core.operation import apply
from jbs.ops.indexing.operations import Gather, Scatter
from jbs.ops.rearrange.api import tile
from jbs.sparse import block_csr
from jbs.sparse.array import BlockSparse, checked, checked_layout
from jbs.sparse.layout import Layout
from jbs.sparse.targets import as_int32, checked_index


def gather(x: BlockSparse, index: BlockSparse, axis: int) -> BlockSparse:
    """Computes `jnp.take_along_axis` at the stored entries of `index`. The result has the layout of `index`.

    An absent block of `x` reads as 0, and negative indices count from the end. As in `jax.numpy`, an index out of range
    gives NaN for floats, the minimum for signed integers, the maximum for unsigned ones, and True for bool.

    Args:
        x: The array to read, of any dtype and block size.
        index: Integers. Its shape must broadcast against that of `x` along every axis except `axis`.
        axis: Any axis of `x`, batch axes included. It must be negative if `index` and `x` differ in their number of
            axes.

    Example:
        >>> x = jbs.from_dense(jnp.eye(32), 16)
        >>> index = jbs.to_sparse(jnp.full((32, 1), 3), jbs.Layout.full((32, 1), 16))
        >>> jbs.to_dense(jbs.gather(x, index, axis=-1))[2:5, 0]
        Array([0., 1., 0.], dtype=float32)
    """
    axis = _axis(axis, x, index)
    checks.broadcast_batches(x=without_axis(x.shape[:-2], axis), index=without_axis(index.shape[:-2], axis))
    for other in {-2, -1} - {axis}:
        x_size, index_size = x.shape[other], index.shape[other]
        if x_size != index_size and 1 not in (x_size, index_size):
            raise ValueError(f"index must broadcast against x's shape {x.shape} but for axis {axis}, got {index.shape}")
        if x_size != index_size:
            reps = (x_size * index_size, 1)[:: 1 if other == -2 else -1]
            x, index = (tile(x, reps), index) if x_size == 1 else (x, tile(index, reps))
    operands = Operand(x.blocks, x.layout), Operand(as_int32(index.blocks), index.layout)
    return BlockSparse(apply(Gather(backends.choice(), axis, fills=True), *operands), index.layout)


def scatter(
    x: BlockSparse, index: BlockSparse, axis: int, out_layout: Layout, *, reduce: Literal["sum", "set"] = "sum"
) -> BlockSparse:
    """Moves each stored entry of `x` to the position along `axis` that `index` gives.

    The result starts as zeros on `out_layout`. Negative indices count from the end. An entry is dropped if its index is
    out of range, or points into a block that `out_layout` does not store.

    Args:
        x: The values, of any dtype. Booleans cannot be summed.
        index: Integers, on the same layout as `x`.
        axis: As in `gather`. Along a batch axis, `out_layout.batch_shape` gives the size of the result.
        out_layout: The result's layout, of any block size. `layouts.from_targets` builds one that drops nothing.
        reduce: What happens when several entries have the same destination. "sum" adds them in a fixed order, in at
            least 32 bits. "set" keeps the last one.

    Example:
        >>> x = jbs.to_sparse(jnp.ones((32, 32)), jbs.layouts.banded((32, 32), 16, 0, 0))
        >>> index = jbs.to_sparse(jnp.full((32, 32), 2), x.layout)
        >>> jbs.to_dense(jbs.scatter(x, index, -1, jbs.Layout.full((32, 4), 16)))[31]
        Array([ 0.,  0., 16.,  0.], dtype=float32)
    """
    axis, out_layout = _axis(axis, x, index), checked_layout("out_layout", out_layout)
    if reduce not in ("sum", "set"):
        raise ValueError(f"reduce must be 'sum' or 'set', got {reduce!r}")
    if reduce == "sum" and x.dtype == jnp.bool_:
        raise TypeError("x must hold numbers to be summed, got bool; use x.astype, or reduce='set'")
    batch = checks.broadcast_batches(x=x.shape[:-2], index=index.shape[:-2])
    layout = _shared_layout(x.layout, index.layout)
    if any(x.shape[other] != out_layout.shape[other] for other in {-2, -1} - {axis}):
        raise ValueError(f"out_layout must have x's shape {layout.shape} but for axis {axis}, got {out_layout.shape}")
    if len(out_layout.batch_shape) < -axis - 2:
        raise ValueError(
            f"out_layout's batch shape gives the result's size along axis {axis}, so it needs at least "
            f"{-axis - 2} batch axes, got {out_layout.batch_shape}; see layouts.from_targets"
        )
    checks.broadcast_batches(x=without_axis(batch, axis), out_layout=without_axis(out_layout.batch_shape, axis))
    operands = Operand(x.blocks, layout), Operand(as_int32(index.blocks), layout), Operand(None, out_layout)
    return BlockSparse(apply(Scatter(backends.choice(), axis, adds=reduce == "sum"), *operands), out_layout)


def _axis(axis: Any, x: BlockSparse, index: BlockSparse) -> int:
    """Returns `axis` as a negative number, since the shapes of `x` and `index` line up at their ends."""
    from_end = checks.axis_from_end(axis, checked("x", x).ndim)
    if checked_index(index).ndim != x.ndim and axis >= 0:
        raise ValueError(
            f"axis {axis} is not the same axis of x's shape {x.shape} and index's shape {index.shape}; "
            "count it from the end, as a negative number"
        )
    return from_end


def _shared_layout(x_layout: Layout, index_layout: Layout) -> Layout:
    """The layout that `x` and `index` must share.

    Traced layouts cannot be compared until they run, so a mismatch between them is flagged as an overflow.
    """
    if x_layout == index_layout:
        return x_layout
    message = "index must have x's layout {}, got another {}, {}; see jbs.relayout"
    for field in ("shape", "block", "capacity"):
        if getattr(x_layout, field) != getattr(index_layout, field):
            raise ValueError(message.format(x_layout, field, index_layout))
    xp = block_csr.namespace(x_layout, index_layout)
    coordinates = xp.broadcast_arrays(*x_layout.coordinates, *index_layout.coordinates)
    differs = ((coordinates[0] != coordinates[2]) | (coordinates[1] != coordinates[3])).any(-1)
    if not checks.is_traced(differs) and differs.any():
        raise ValueError(message.format(x_layout, "pattern", index_layout))
    if x_layout.is_static and index_layout.is_static:
        return x_layout
    return x_layout.flagged(differs | (xp.broadcast_to(xp.asarray(index_layout.lost), differs.shape) != 0))
