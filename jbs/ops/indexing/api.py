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
    """`jnp.take_along_axis` at the stored entries of `index`, whose layout the result takes.

    An absent block of `x` reads as 0. Negative indices count from the end. Out of range, the result is NaN or,
    as in `jax.numpy`, the least signed integer, the greatest unsigned one, or True.

    Args:
        x: Any dtype and block size.
        index: Integers. Its shape broadcasts against that of `x`, but for `axis`.
        axis: Any axis of `x`, batch axes included. It must be negative if `index` has another number of axes.

    Example:
        >>> x = jbs.from_dense(jnp.eye(32), 16)
        >>> index = jbs.to_sparse(jnp.full((32, 1), 3), jbs.Layout.full((32, 1), 16))
        >>> jbs.to_dense(jbs.gather(x, index, axis=-1))[2:5, 0]
        Array([0., 1., 0.], dtype=float32)
    """
    axis = _axis(axis, x, index)
    checks.broadcast_batches(x=without_axis(x.shape[:-2], axis), index=without_axis(index.shape[:-2], axis))
    for other in {-2, -1} - {axis}:
        ours, theirs = x.shape[other], index.shape[other]
        if ours != theirs and 1 not in (ours, theirs):
            raise ValueError(f"index must broadcast against x's shape {x.shape} but for axis {axis}, got {index.shape}")
        if ours != theirs:
            reps = (ours * theirs, 1)[:: 1 if other == -2 else -1]
            x, index = (tile(x, reps), index) if ours == 1 else (x, tile(index, reps))
    operands = Operand(x.blocks, x.layout), Operand(as_int32(index.blocks), index.layout)
    return BlockSparse(apply(Gather(backends.choice(), axis, fills=True), *operands), index.layout)


def scatter(
    x: BlockSparse, index: BlockSparse, axis: int, out_layout: Layout, *, reduce: Literal["sum", "set"] = "sum"
) -> BlockSparse:
    """Sends each stored entry of `x` along `axis` to where `index` says, into zeros on `out_layout`.

    Negative indices count from the end. What lands out of range, or in an absent block, is dropped.

    Args:
        x: Any dtype, but bool cannot be summed.
        index: Integers on the layout of `x`.
        axis: As in `gather`. Along a batch axis, the result's size is that of `out_layout.batch_shape`.
        out_layout: Of any block size. `layouts.from_targets` gives one that drops nothing.
        reduce: "sum" adds the entries that meet, in float32 at least and in a fixed order. With "set", the last stays.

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
    """`axis`, counted from the end, where `x` and `index` line up."""
    from_end = checks.axis_from_end(axis, checked("x", x).ndim)
    if checked_index(index).ndim != x.ndim and axis >= 0:
        raise ValueError(
            f"axis {axis} is not the same axis of x's shape {x.shape} and index's shape {index.shape}; "
            "count it from the end, as a negative number"
        )
    return from_end


def _shared_layout(ours: Layout, theirs: Layout) -> Layout:
    """The layout of both `x` and `index`. Traced ones cannot be compared here, so a mismatch counts as overflow."""
    if ours == theirs:
        return ours
    message = "index must have x's layout {}, got another {}, {}; see jbs.relayout"
    for field in ("shape", "block", "capacity"):
        if getattr(ours, field) != getattr(theirs, field):
            raise ValueError(message.format(ours, field, theirs))
    xp = block_csr.namespace(ours, theirs)
    lists = xp.broadcast_arrays(*ours.coordinates, *theirs.coordinates)
    differs = ((lists[0] != lists[2]) | (lists[1] != lists[3])).any(-1)
    if not checks.is_traced(differs) and differs.any():
        raise ValueError(message.format(ours, "pattern", theirs))
    if ours.is_static and theirs.is_static:
        return ours
    return ours.flagged(differs | (xp.broadcast_to(xp.asarray(theirs.lost), differs.shape) != 0))
