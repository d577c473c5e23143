"""Spreads dense values over the stored blocks and adds them up there; and its gradient, sums along rows or columns."""

import dataclasses
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs import backends, checks, padding
from jbs.backends.operand import Operand, dense_result, joint_batch, sparse_result, sum_dtype
from jbs.backends.xla.combine import at_blocks
from jbs.checks import Shape
from jbs.layout import Layout
from jbs.ops.convert import ToDense
from jbs.ops.operation import Operation, Wanted, after_summing, apply, summed_axes


def spread(backend: backends.Choice, values: jax.Array, layout: Layout) -> jax.Array:
    """The blocks on `layout` of dense `values`, whose last two axes broadcast to its shape."""
    return apply(Spread(backend), Operand(values), Operand(None, layout))


def line_sums(backend: backends.Choice, x: Operand, summed: tuple[int, ...] = ()) -> jax.Array:
    """`[..., M, 1]` sums of the rows of `x`, and over some batch axes, in one fixed order."""
    return apply(LineSums(backend, summed), x)


@dataclasses.dataclass(frozen=True)
class Spread(Operation):
    """One term, or the sum or difference of two, on the layout of a last operand.

    A term is on that layout too, or dense with matrices that broadcast; a lone one is a row, a column or a number.
    XLA adds those to stored blocks near the speed of a copy, and can fuse them with their neighbours. The rest
    takes a kernel.
    """

    subtracts: bool = False

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        return sparse_result(joint_batch(*operands), operands[-1].pattern, operands[0].data.dtype).data

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        *terms, out = *operands[:-1], Operand(self.result(*operands), operands[-1].layout)
        if len(terms) == 1:
            return padding.clean(jnp.broadcast_to(at_blocks(terms[0], out.pattern), out.data.shape), out.pattern)
        a, b = terms
        if (a.is_sparse and 1 in b.shape) or 0 in out.shape or out.data.dtype not in (*checks.FLOATS, jnp.int32):
            routines = backends.routines("xla", on_cuda=False)
        return routines.combine(a, b, out, self.subtracts)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        # Empty arrays stand for the dense terms, to keep their shapes.
        return [None if x.is_sparse else jnp.zeros((0, *x.shape), bool) for x in operands[:-1]], operands[-1].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        terms, g = residuals[0], Operand(cotangent, residuals[1])
        gradients = [
            None if batch is None else self._gradient(g, x, batch) for x, batch in zip(terms, wanted, strict=False)
        ]
        if self.subtracts and gradients[1] is not None:
            gradients[1] = -gradients[1]
        return [*gradients, None]

    def _gradient(self, g: Operand, term: jax.Array | None, batch: Shape) -> jax.Array:
        if term is None:
            return padding.clean(g.data, g.pattern)
        shape, summed = term.shape[-2:], summed_axes(batch, g.data_batch)
        if shape == (1, 1):
            axes = (*(axis - 3 for axis in summed), -3, -2, -1)
            total = padding.clean(g.data, g.pattern).sum(axes, sum_dtype(g.data.dtype), keepdims=True)[..., 0]
            return padding.poison(total.astype(g.data.dtype), padding.overflow(total.shape[:-2], g.layout))
        if shape == g.shape:
            return apply(ToDense(self.backend, summed), g, Operand(jnp.zeros((1, 1), g.data.dtype)))
        return line_sums(self.backend, g.T, summed).mT if shape[0] == 1 else line_sums(self.backend, g, summed)


@dataclasses.dataclass(frozen=True)
class LineSums(Operation):
    """`line_sums`."""

    summed: tuple[int, ...] = ()

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        (x,) = operands
        return dense_result(after_summing(joint_batch(x), self.summed), (x.shape[0], 1), x.data.dtype).data

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        return reduce_lines(routines, operands[0], Operand(self.result(*operands)), maximum=False)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return dataclasses.replace(operands[0], data=None)

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        blocks = spread(self.backend, cotangent.mT if residuals.transposed else cotangent, residuals.layout)
        return [jnp.broadcast_to(blocks, np.broadcast_shapes(wanted[0] or (), blocks.shape[:-3]) + blocks.shape[-3:])]


def reduce_lines(routines: ModuleType, x: Operand, out: Operand, *, maximum: bool) -> jax.Array:
    """The sum or the maximum of each row. Dtypes that the kernel does not compute in are left to plain JAX."""
    if 0 in (x.data.size, math.prod(x.shape), *joint_batch(x)):
        empty = jnp.full(out.data.shape, -jnp.inf if maximum else 0, out.data.dtype)
        return padding.poison(empty, padding.overflow(out.data_batch, x.layout))
    if x.data.dtype not in checks.FLOATS:
        routines = backends.routines("xla", on_cuda=False)
    return routines.reduce_rows(x, out, maximum)
