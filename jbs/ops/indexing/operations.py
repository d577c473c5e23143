"""The Operations that gather and scatter. Each is the gradient of the other."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape
from jbs.core.backends import Backend
from jbs.core.operand import Operand, joint_batch, of_one_rank, sparse_result, without_axis
from jbs.core.operation import LinearOperation, Operation, Wanted, after_summing, apply, summed_axes
from jbs.core.sharding_rule import Axes, Name, divided
from jbs.ops.indexing.dispatch import implementation
from jbs.sparse import padding
from jbs.sparse.targets import wrapped

_OUT_OF_RANGE = 2**31 - 1  # an index that is out of range along any axis


def _overflow(batch: Shape, axis: int, source: Operand, out: Operand) -> jax.Array | None:
    """The result's overflow flags. Along a batch axis, each result depends on every matrix of the source."""
    source_flags = padding.overflow(without_axis(batch, axis), source.layout)
    return padding.any_flag(
        batch, padding.overflow_flags(out.layout) + ([] if source_flags is None else [source_flags])
    )


@dataclasses.dataclass(frozen=True)
class Gather(LinearOperation):
    """Gathers the entries of a sparse operand that a second operand indexes.

    Attributes:
        axis: The indexed axis, counted from the end of the dense shape.
        fills: Whether an index out of range gives NaN. Otherwise it gives 0.
        batch: The result is broadcast to this batch shape.
        summed: The batch axes that it is then summed over.
    """

    axis: int
    fills: bool = False
    batch: Shape = ()
    summed: tuple[int, ...] = ()

    def _joint(self, x: Operand, index: Operand) -> Shape:
        return np.broadcast_shapes(without_axis(joint_batch(x), self.axis), joint_batch(index), self.batch)

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        x, index = operands
        return sparse_result(after_summing(self._joint(x, index), self.summed), index.pattern, x.data.dtype).data

    def axes(self, *operands: Operand) -> Axes:
        return Axes(whole=(self.axis + 2,))

    def on_device(self, parts: Mapping[Name, int], *operands: Operand) -> Operation:
        return dataclasses.replace(self, batch=divided(self.batch, parts))

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        x, index, out = of_one_rank(*operands, Operand(self.result(*operands), operands[1].layout))
        zero = jnp.zeros((), x.data.dtype)
        fill = jnp.full((), padding.sentinel(x.data.dtype), x.data.dtype) if self.fills else zero
        flags = _overflow(out.data_batch, self.axis, x, out)
        if 0 in (x.data.size, *x.shape, *out.shape, *self._joint(x, index)):
            size = (*joint_batch(x), *x.shape)[self.axis]
            blocks = jnp.where(wrapped(index.data, size) < 0, fill, zero) if self.fills else zero
            return padding.poison(padding.clean(jnp.broadcast_to(blocks, out.data.shape), out.pattern), flags)
        return implementation(backend, x, out).gather(
            x, Operand(fill.reshape(1, 1)), out, index=index, axis=self.axis, flags=flags
        )

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[0].layout, operands[1]

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        layout, index = residuals
        g, gradient_batch = Operand(cotangent, index.layout), np.broadcast_shapes(wanted[0] or (), layout.batch_shape)
        joint = np.broadcast_shapes(
            without_axis(joint_batch(g, index), self.axis), without_axis(gradient_batch, self.axis)
        )
        scatter = Scatter(self.backend, self.axis, True, gradient_batch, summed_axes(gradient_batch, joint))
        return [apply(scatter, g, index, Operand(None, layout)), None]


@dataclasses.dataclass(frozen=True)
class Scatter(LinearOperation):
    """Scatters a sparse operand to the indices in a second operand, onto the layout of a third.

    With `adds`, entries that collide are summed, and otherwise the last one wins. The other fields are as in `Gather`.
    """

    axis: int
    adds: bool
    batch: Shape = ()
    summed: tuple[int, ...] = ()

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        x, index, out = operands
        joint = np.broadcast_shapes(without_axis(joint_batch(x, index), self.axis), out.layout_batch, self.batch)
        return sparse_result(after_summing(joint, self.summed), out.pattern, x.data.dtype).data

    def axes(self, *operands: Operand) -> Axes:
        return Axes(whole=(self.axis + 2,))

    def on_device(self, parts: Mapping[Name, int], *operands: Operand) -> Operation:
        return dataclasses.replace(self, batch=divided(self.batch, parts))

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        x, index, out = of_one_rank(*operands[:2], Operand(self.result(*operands), operands[2].layout))
        flags = _overflow(out.data_batch, self.axis, x, out)
        if 0 in (x.data.size, index.data.size, *x.shape, *out.shape):
            return padding.poison(jnp.zeros(out.data.shape, out.data.dtype), flags)
        scatter = implementation(backend, x, out).scatter
        return scatter(x, out, index=index, axis=self.axis, adds=self.adds, flags=flags)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[1:]

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        index, out = residuals
        g, gradient_batch = Operand(cotangent, out.layout), np.broadcast_shapes(wanted[0] or (), index.layout_batch)
        if not self.adds:
            index = self._winners(index, out, gradient_batch)
        joint = np.broadcast_shapes(without_axis(g.data_batch, self.axis), joint_batch(index), gradient_batch)
        return [
            apply(Gather(self.backend, self.axis, False, gradient_batch, summed_axes(gradient_batch, joint)), g, index),
            None,
            None,
        ]

    def _winners(self, index: Operand, out: Operand, batch: Shape) -> Operand:
        """`index`, but out of range for each entry that a later one overwrote, since it gets no gradient."""
        shape = joint_batch(index) + index.data.shape[-3:]
        if self.axis < -2:
            size = np.broadcast_shapes(batch, shape[:-3])[self.axis + 2]
            write_order = padding.with_rank(
                np.arange(size, dtype=np.int32).reshape((size,) + (1,) * -self.axis), len(shape)
            )
        else:
            write_order = padding.positions(index.pattern, len(shape))[self.axis]
        write_order = jnp.broadcast_to(write_order, np.broadcast_shapes(write_order.shape, shape))
        last = apply(self, Operand(write_order, index.layout), index, out)
        is_last = (
            apply(Gather(self.backend, self.axis, False, write_order.shape[:-3]), Operand(last, out.layout), index)
            == write_order
        )
        return Operand(jnp.where(is_last, index.data, _OUT_OF_RANGE), index.layout)
