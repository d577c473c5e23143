"""Gather and scatter along any axis. Each is the gradient of the other."""

import dataclasses
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jbs import backends, checks, padding, tables
from jbs.array import BlockSparse, checked, checked_layout
from jbs.backends.directory import without
from jbs.backends.operand import Operand, joint_batch, of_one_rank, sparse_result
from jbs.checks import Shape
from jbs.layout import Layout
from jbs.ops.division import Axes, Name, divided
from jbs.ops.operation import Operation, Wanted, after_summing, apply, summed_axes
from jbs.ops.rearrange import tile
from jbs.targets import as_int32, checked_index, wrapped

_NOWHERE = 2**31 - 1  # an index that is out of range along any axis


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
    checks.broadcast_batches(x=without(x.shape[:-2], axis), index=without(index.shape[:-2], axis))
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
    checks.broadcast_batches(x=without(batch, axis), out_layout=without(out_layout.batch_shape, axis))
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
    xp = tables.namespace(ours, theirs)
    lists = xp.broadcast_arrays(*ours.coordinates, *theirs.coordinates)
    differs = ((lists[0] != lists[2]) | (lists[1] != lists[3])).any(-1)
    if not checks.is_traced(differs) and differs.any():
        raise ValueError(message.format(ours, "pattern", theirs))
    if ours.is_static and theirs.is_static:
        return ours
    return ours.flagged(differs | (xp.broadcast_to(xp.asarray(theirs.lost), differs.shape) != 0))


def _overflow(batch: Shape, axis: int, source: Operand, out: Operand) -> jax.Array | None:
    """Across a batch, every result draws on every matrix of the source."""
    drawn = padding.overflow(without(batch, axis), source.layout)
    return padding.any_flag(batch, padding.overflow_flags(out.layout) + ([] if drawn is None else [drawn]))


@dataclasses.dataclass(frozen=True)
class Gather(Operation):
    """The entries of a sparse operand that a second one points at, summed over some batch axes.

    Attributes:
        axis: Counts from the end of the dense shape.
        fills: Whether an index out of range gives NaN, or 0.
        batch: The result is broadcast to this batch shape before the sum.
    """

    axis: int
    fills: bool = False
    batch: Shape = ()
    summed: tuple[int, ...] = ()

    def _joint(self, x: Operand, index: Operand) -> Shape:
        return np.broadcast_shapes(without(joint_batch(x), self.axis), joint_batch(index), self.batch)

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        x, index = operands
        return sparse_result(after_summing(self._joint(x, index), self.summed), index.pattern, x.data.dtype).data

    def axes(self, *operands: Operand) -> Axes:
        return Axes(whole=(self.axis + 2,))

    def on_device(self, parts: Mapping[Name, int], *operands: Operand) -> Operation:
        return dataclasses.replace(self, batch=divided(self.batch, parts))

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        x, index, out = of_one_rank(*operands, Operand(self.result(*operands), operands[1].layout))
        zero = jnp.zeros((), x.data.dtype)
        fill = jnp.full((), padding.sentinel(x.data.dtype), x.data.dtype) if self.fills else zero
        flags = _overflow(out.data_batch, self.axis, x, out)
        if 0 in (x.data.size, *x.shape, *out.shape, *self._joint(x, index)):
            size = (*joint_batch(x), *x.shape)[self.axis]
            blocks = jnp.where(wrapped(index.data, size) < 0, fill, zero) if self.fills else zero
            return padding.poison(padding.clean(jnp.broadcast_to(blocks, out.data.shape), out.pattern), flags)
        return routines.gather(x, Operand(fill.reshape(1, 1)), out, index=index, axis=self.axis, flags=flags)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[0].layout, operands[1]

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        layout, index = residuals
        g, kept = Operand(cotangent, index.layout), np.broadcast_shapes(wanted[0] or (), layout.batch_shape)
        joint = np.broadcast_shapes(without(joint_batch(g, index), self.axis), without(kept, self.axis))
        scatter = Scatter(self.backend, self.axis, True, kept, summed_axes(kept, joint))
        return [apply(scatter, g, index, Operand(None, layout)), None]


@dataclasses.dataclass(frozen=True)
class Scatter(Operation):
    """A sparse operand sent to where a second one points, on the layout of a third, and summed over some batch axes."""

    axis: int
    adds: bool
    batch: Shape = ()
    summed: tuple[int, ...] = ()

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        x, index, out = operands
        joint = np.broadcast_shapes(without(joint_batch(x, index), self.axis), out.layout_batch, self.batch)
        return sparse_result(after_summing(joint, self.summed), out.pattern, x.data.dtype).data

    def axes(self, *operands: Operand) -> Axes:
        return Axes(whole=(self.axis + 2,))

    def on_device(self, parts: Mapping[Name, int], *operands: Operand) -> Operation:
        return dataclasses.replace(self, batch=divided(self.batch, parts))

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        x, index, out = of_one_rank(*operands[:2], Operand(self.result(*operands), operands[2].layout))
        flags = _overflow(out.data_batch, self.axis, x, out)
        if 0 in (x.data.size, index.data.size, *x.shape, *out.shape):
            return padding.poison(jnp.zeros(out.data.shape, out.data.dtype), flags)
        return routines.scatter(x, out, index=index, axis=self.axis, adds=self.adds, flags=flags)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[1:]

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        index, out = residuals
        g, kept = Operand(cotangent, out.layout), np.broadcast_shapes(wanted[0] or (), index.layout_batch)
        if not self.adds:
            index = self._winners(index, out, kept)
        joint = np.broadcast_shapes(without(g.data_batch, self.axis), joint_batch(index), kept)
        return [apply(Gather(self.backend, self.axis, False, kept, summed_axes(kept, joint)), g, index), None, None]

    def _winners(self, index: Operand, out: Operand, batch: Shape) -> Operand:
        """`index`, pointing nowhere at the entries that a later one replaced."""
        shape = joint_batch(index) + index.data.shape[-3:]
        if self.axis < -2:
            size = np.broadcast_shapes(batch, shape[:-3])[self.axis + 2]
            turns = padding.with_rank(np.arange(size, dtype=np.int32).reshape((size,) + (1,) * -self.axis), len(shape))
        else:
            turns = padding.positions(index.pattern, len(shape))[self.axis]
        turns = jnp.broadcast_to(turns, np.broadcast_shapes(turns.shape, shape))
        last = apply(self, Operand(turns, index.layout), index, out)
        is_last = (
            apply(Gather(self.backend, self.axis, False, turns.shape[:-3]), Operand(last, out.layout), index) == turns
        )
        return Operand(jnp.where(is_last, index.data, _NOWHERE), index.layout)
