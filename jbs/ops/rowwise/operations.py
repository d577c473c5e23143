"""The row-wise Operations: softmax, sums and maxima, and the broadcast addition that is a sum's gradient."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.core import backends
from jbs.core.backends import Backend
from jbs.core.operand import Operand, dense_result, has_small_blocks, joint_batch, sparse_result, sum_dtype
from jbs.core.operation import LinearOperation, Operation, Wanted, after_summing, apply, summed_axes
from jbs.ops.convert.operations import ToDense
from jbs.ops.rowwise.dispatch import implementation
from jbs.ops.rowwise.xla import at_blocks
from jbs.sparse import padding
from jbs.sparse.layout import Layout


@dataclasses.dataclass(frozen=True)
class Softmax(Operation):
    """`y = softmax(x)`."""

    causal: bool

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        return sparse_result(joint_batch(*operands), operands[0].pattern, operands[0].data.dtype).data

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        out = Operand(self.result(*operands), operands[0].layout)
        if 0 in out.shape:
            return padding.clean(jnp.zeros(out.data.shape, out.data.dtype), out.pattern)
        if len(operands) == 1:
            return implementation(backend, out).softmax(operands[0], out, self.causal)
        y, g = operands
        return implementation(backend, out).softmax_gradient(y, g, out, self.causal)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return Operand(result, operands[0].layout)

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        gradient = SoftmaxGradient(self.backend, self.causal)
        return [apply(gradient, residuals, Operand(cotangent, residuals.layout))]


class SoftmaxGradient(Softmax):
    """`y * (g - sum(y * g))` along rows: the gradient of `y = softmax(x)` for a cotangent `g`."""

    def is_linear(self, operands: set[int]) -> bool:
        return operands == {1}

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        layout = residuals[0].layout
        rows, columns = padding.positions(layout, cotangent.ndim)

        def visible(blocks: jax.Array) -> jax.Array:
            blocks = jnp.broadcast_to(blocks, cotangent.shape).astype(sum_dtype(cotangent.dtype))
            return padding.clean(jnp.where(columns <= rows, blocks, 0) if self.causal else blocks, layout)

        y, g, h = visible(residuals[0].data), visible(residuals[1].data), visible(cotangent)

        def expectation(blocks: jax.Array) -> jax.Array:
            sums = row_sums(self.backend, Operand(y * blocks, layout))
            return broadcast_to_blocks(self.backend, sums, layout)

        delta_h = expectation(h)
        gradients = (h * (g - expectation(g)) - g * delta_h, y * (h - delta_h))
        return [gradient.astype(cotangent.dtype) for gradient in gradients]


def broadcast_to_blocks(backend: backends.Choice, values: jax.Array, layout: Layout) -> jax.Array:
    """The blocks on `layout` of dense `values`, whose last two axes broadcast to its shape."""
    return apply(BroadcastAdd(backend), Operand(values), Operand(None, layout))


def row_sums(backend: backends.Choice, x: Operand, summed: tuple[int, ...] = ()) -> jax.Array:
    """The `[..., M, 1]` row sums of `x`, also summed over the batch axes `summed`. The order of the sum is fixed."""
    return apply(RowSum(backend, summed), x)


@dataclasses.dataclass(frozen=True)
class BroadcastAdd(LinearOperation):
    """Evaluates one addend, or the sum or difference of two, at the stored entries of the last operand's layout.

    An addend is either on that layout too, or dense with matrices that broadcast. A lone addend is a row, a column or a
    scalar. XLA adds those shapes to stored blocks almost as fast as it copies, and can fuse the addition with its
    neighbours. The other cases use a kernel, unless the blocks are small.
    """

    subtracts: bool = False

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        return sparse_result(joint_batch(*operands), operands[-1].pattern, operands[0].data.dtype).data

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        *addends, out = *operands[:-1], Operand(self.result(*operands), operands[-1].layout)
        if len(addends) == 1:
            return padding.clean(jnp.broadcast_to(at_blocks(addends[0], out.pattern), out.data.shape), out.pattern)
        a, b = addends
        is_vector_sum = a.is_sparse and 1 in b.shape
        if (
            is_vector_sum
            or 0 in out.shape
            or has_small_blocks(out)
            or out.data.dtype not in (*checks.FLOATS, jnp.int32)
        ):
            backend = "xla"
        return implementation(backend).broadcast_add(a, b, out, self.subtracts)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        # The gradient needs only the shapes of the dense addends, so empty arrays stand in for them.
        return [None if x.is_sparse else jnp.zeros((0, *x.shape), bool) for x in operands[:-1]], operands[-1].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        addends, g = residuals[0], Operand(cotangent, residuals[1])
        gradients = [
            None if batch is None else self._gradient(g, x, batch) for x, batch in zip(addends, wanted, strict=False)
        ]
        if self.subtracts and gradients[1] is not None:
            gradients[1] = -gradients[1]
        return [*gradients, None]

    def _gradient(self, g: Operand, addend: jax.Array | None, batch: Shape) -> jax.Array:
        """The gradient of one addend: `g` summed over the axes along which it broadcast. None is a sparse addend."""
        if addend is None:
            return padding.clean(g.data, g.pattern)
        shape, summed = addend.shape[-2:], summed_axes(batch, g.data_batch)
        if shape == (1, 1):
            axes = (*(axis - 3 for axis in summed), -3, -2, -1)
            total = padding.clean(g.data, g.pattern).sum(axes, sum_dtype(g.data.dtype), keepdims=True)[..., 0]
            return padding.poison(total.astype(g.data.dtype), padding.overflow(total.shape[:-2], g.layout))
        if shape == g.shape:
            return apply(ToDense(self.backend, summed), g, Operand(jnp.zeros((1, 1), g.data.dtype)))
        return row_sums(self.backend, g.T, summed).mT if shape[0] == 1 else row_sums(self.backend, g, summed)


@dataclasses.dataclass(frozen=True)
class RowSum(LinearOperation):
    """The `[..., M, 1]` sums of a sparse operand's rows, also summed over the batch axes `summed`."""

    summed: tuple[int, ...] = ()

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        (x,) = operands
        return dense_result(after_summing(joint_batch(x), self.summed), (x.shape[0], 1), x.data.dtype).data

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        return _reduce_rows(backend, operands[0], Operand(self.result(*operands)), maximum=False)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return dataclasses.replace(operands[0], data=None)

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        blocks = broadcast_to_blocks(
            self.backend, cotangent.mT if residuals.transposed else cotangent, residuals.layout
        )
        return [jnp.broadcast_to(blocks, np.broadcast_shapes(wanted[0] or (), blocks.shape[:-3]) + blocks.shape[-3:])]


def _reduce_rows(backend: Backend, x: Operand, out: Operand, *, maximum: bool) -> jax.Array:
    """The sum or the maximum of each row."""
    if 0 in (x.data.size, math.prod(x.shape), *joint_batch(x)):
        empty = jnp.full(out.data.shape, -jnp.inf if maximum else 0, out.data.dtype)
        return padding.poison(empty, padding.overflow(out.data_batch, x.layout))
    if not (has_small_blocks(x) or jnp.issubdtype(x.data.dtype, jnp.inexact)):
        backend = "xla"  # A sum of integers is the same in any order, and XLA reads large blocks well.
    return implementation(backend, x).reduce_rows(x, out, maximum)


class RowMax(RowSum):
    """The `[..., M, 1]` maxima of a sparse operand's rows."""

    def is_linear(self, operands: set[int]) -> bool:
        return False

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        return _reduce_rows(backend, operands[0], Operand(self.result(*operands)), maximum=True)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[0], result

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        x, row_max = residuals
        maxima = broadcast_to_blocks(self.backend, jax.lax.stop_gradient(row_max), x.layout)
        is_max = x.data == maxima
        ties = row_sums(self.backend, Operand(is_max.astype(jnp.int32), x.layout))
        dtype = sum_dtype(cotangent.dtype)
        divisor = jnp.where(jnp.isnan(row_max), jnp.nan, jnp.maximum(ties, 1).astype(dtype))
        shares = (cotangent.astype(dtype) / divisor).astype(cotangent.dtype)
        return [jnp.where(is_max | jnp.isnan(maxima), broadcast_to_blocks(self.backend, shares, x.layout), 0)]
