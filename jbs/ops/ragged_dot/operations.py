"""The `Operation`s for the grouped GEMM and for its weight gradient, and the gradients of both."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.base.checks import Shape
from jbs.core.backends import Backend
from jbs.core.operand import Operand, Stack, joint_batch
from jbs.core.operation import Operation, Wanted, after_summing, apply, product_rule, summed_axes
from jbs.core.sharding_rule import Axes
from jbs.ops.ragged_dot.dispatch import implementation
from jbs.ops.ragged_dot.problem import Product, WeightGradient


class _GroupedProduct(Operation):
    """A product of the first two operands. The third holds the group bounds."""

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands

    def tangent(self, residuals: Any, tangents: Sequence[jax.Array | None]) -> jax.Array:
        terms = product_rule(lambda a, b: apply(self, a, b, residuals[2]), residuals, tangents)
        return functools.reduce(operator.add, terms)

    def is_linear(self, operands: set[int]) -> bool:
        return len(operands) == 1


@dataclasses.dataclass(frozen=True)
class RaggedDot(_GroupedProduct):
    """Multiplies each group of rows of `x` by its matrix of `w`, which may be transposed."""

    dtype: Any
    precision: Precision
    checkpoint_name = "jbs.ragged_dot"

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        x, w, _ = operands
        return jax.ShapeDtypeStruct((*joint_batch(*operands), x.shape[0], w.shape[1]), self.dtype)

    def axes(self, *operands: Operand) -> Axes:
        return Axes(operands={0: (("k",),), 1: operands[1].oriented((("k",), ("n",)))}, results={0: (("n",),)})

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        (x, w, bounds), out = operands, self.result(*operands)
        if w.data.size == 0:
            return jnp.zeros_like(out)
        return implementation(backend).product(Product([x], [w], bounds, self.precision, self.dtype))[0][0]

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        x, w, bounds = residuals
        g, dx, dw = Operand(cotangent.astype(x.data.dtype)), None, None
        if wanted[0] is not None:
            dx = apply(dataclasses.replace(self, dtype=x.data.dtype), g, w.T, bounds)
        if wanted[1] is not None:
            weight_gradient = RaggedDotWeightGradient(
                self.backend, w.data.dtype, self.precision, summed_axes(wanted[1], g.data_batch)
            )
            dw = apply(weight_gradient, *w.oriented((x, g)), bounds)
        return [dx, dw, None]


@dataclasses.dataclass(frozen=True)
class RaggedDotWeightGradient(_GroupedProduct):
    """The weight gradient: `x.T @ y` over the rows of each group, summed over the batch axes in `summed`."""

    dtype: Any
    precision: Precision
    summed: tuple[int, ...] = ()

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        x, y, bounds = operands
        batch = after_summing(joint_batch(*operands), self.summed)
        return jax.ShapeDtypeStruct((*batch, bounds.data.shape[-1] - 1, x.shape[1], y.shape[1]), self.dtype)

    def axes(self, *operands: Operand) -> Axes:
        return Axes(operands={0: (("k",),), 1: (("n",),)}, results={0: (("k",), ("n",))})

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        (x, y, bounds), out = operands, self.result(*operands)
        if 0 in (x.shape[0], *joint_batch(*operands)):
            return jnp.zeros_like(out)
        return implementation(backend).weight_gradient(WeightGradient(x, y, bounds, self.precision, Stack(out)))

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        x, y, bounds = residuals
        product, joint = RaggedDot(self.backend, x.data.dtype, self.precision), joint_batch(*residuals)

        def gradient(batch: Shape | None, other: Operand, w: Operand) -> jax.Array | None:
            if batch is None:
                return None
            rows = apply(product, other, w, bounds)
            return jnp.broadcast_to(rows, joint + rows.shape[-2:])

        return [gradient(wanted[0], y, Stack(cotangent).T), gradient(wanted[1], x, Stack(cotangent)), None]
