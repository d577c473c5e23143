"""The three grouped GEMMs between tokens and their sorted rows, each of whose gradients are the other two.

The operands of each are a `Routing` and then its factors.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.base.checks import Shape
from jbs.core.backends import Backend
from jbs.core.operand import Operand, Stack, joint_batch
from jbs.core.operation import Operation, Wanted, after_summing, apply, summed_axes
from jbs.core.sharding_rule import Axes
from jbs.ops.moe.routing import Routing, summed_rows
from jbs.ops.ragged_dot.dispatch import implementation
from jbs.ops.ragged_dot.problem import Product, WeightGradient

_FACTORS = len(Routing._fields)  # the position of the first factor


@dataclasses.dataclass(frozen=True)
class Routed(Operation):
    """An operation on routed tokens. Its methods apply the three products."""

    precision: Precision

    def dispatch(self, routing: Routing, x: jax.Array, w: Operand) -> jax.Array:
        """Each row's token of `x` times its expert's matrix."""
        return apply(Dispatch(self.backend, self.precision), *routing, Operand(x), w)

    def combine(self, routing: Routing, rows: Sequence[jax.Array], ws: Sequence[Operand], tokens: int) -> jax.Array:
        """For each token, the sum over its rows, and over the pairs of `rows` and `ws`, of the row times the matrix."""
        pairs = [factor for x, w in zip(rows, ws, strict=True) for factor in (Operand(x), w)]
        return apply(Combine(self.backend, self.precision, tokens), *routing, *pairs)

    def outer(self, routing: Routing, x: jax.Array, y: jax.Array, w: Operand, batch: Shape | None) -> jax.Array | None:
        """The gradient of `w` in `dispatch(routing, x, w)` for the cotangent `y`, if it is wanted with that batch."""
        if batch is None:
            return None
        operands = *routing, Operand(x), Operand(y)
        summed = summed_axes(batch, joint_batch(*operands))
        return apply(OuterProducts(self.backend, self.precision, w.transposed, summed), *operands)

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def is_linear(self, operands: set[int]) -> bool:
        return len(operands) == 1


def split(operands: Sequence[Any]) -> tuple[Routing, Sequence[Any]]:
    return Routing(*operands[:_FACTORS]), operands[_FACTORS:]


def named(*axes: Any) -> dict[int, Any]:
    """The sharding rule's names for the operands after the routing."""
    return dict(enumerate(axes, _FACTORS))


@dataclasses.dataclass(frozen=True)
class Dispatch(Routed):
    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        routing, (x, w) = split(operands)
        return jax.ShapeDtypeStruct((*joint_batch(*operands), routing.tokens.data.shape[-1], w.shape[1]), x.data.dtype)

    def axes(self, *operands: Operand) -> Axes:
        return Axes(operands=named((), operands[-1].oriented(((), ("n",)))), results={0: (("n",),)})

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        routing, (x, w) = split(operands)
        problem = Product([x], [w], routing.bounds, self.precision, x.data.dtype, rows=routing.tokens.data)
        return implementation(backend).product(problem)[0][0]

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        (routing, (x, w)), (x_batch, w_batch) = split(residuals), split(wanted)[1]
        dx = None if x_batch is None else self.combine(routing, [cotangent], [w.T], x.shape[0])
        return [*[None] * _FACTORS, dx, self.outer(routing, x.data, cotangent, w, w_batch)]


def alike(operands: Sequence[Operand]) -> list[Operand]:
    """Broadcasts operands of one kind to one batch shape."""
    arrays = jnp.broadcast_arrays(*(x.data for x in operands))
    return [dataclasses.replace(x, data=data) for x, data in zip(operands, arrays, strict=True)]


def combined(
    backend: Backend, routing: Routing, xs: Sequence[Operand], ws: Sequence[Operand], tokens: int, precision: Precision
) -> jax.Array:
    problem = Product(alike(xs), alike(ws), routing.bounds, precision, xs[0].data.dtype, fills=False)
    return summed_rows(backend, implementation(backend).product(problem)[0][0], routing.rows.data, tokens)


@dataclasses.dataclass(frozen=True)
class Combine(Routed):
    tokens: int

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        w = operands[-1]
        return jax.ShapeDtypeStruct((*joint_batch(*operands), self.tokens, w.shape[1]), w.data.dtype)

    def axes(self, *operands: Operand) -> Axes:
        pair = (("n",),), operands[-1].oriented((("n",), ()))
        return Axes(operands=named(*pair * (len(split(operands)[1]) // 2)))

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        routing, factors = split(operands)
        return combined(backend, routing, factors[::2], factors[1::2], self.tokens, self.precision)

    def is_linear(self, operands: set[int]) -> bool:
        """It is in one factor of each pair. A pair that is left out has no part in the transpose."""
        return len({(position - _FACTORS) // 2 for position in operands}) == len(operands)

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        (routing, factors), batches = split(residuals), split(wanted)[1]
        gradients: list[jax.Array | None] = [None] * _FACTORS
        for x, w, x_batch, w_batch in zip(factors[::2], factors[1::2], batches[::2], batches[1::2], strict=True):
            dx = None if x_batch is None else self.dispatch(routing, cotangent, w.T)
            gradients += [dx, self.outer(routing, cotangent, x.data, w.T, w_batch)]
        return gradients


@dataclasses.dataclass(frozen=True)
class OuterProducts(Routed):
    """For each expert, the sum over its rows of the outer product of the token of `x` and the row of `y`."""

    transposed: bool  # whether the result is stored transposed
    summed: tuple[int, ...]

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        routing, (x, y) = split(operands)
        shape = Operand(None, transposed=self.transposed).oriented((x.shape[1], y.shape[1]))
        batch = after_summing(joint_batch(*operands), self.summed)
        return jax.ShapeDtypeStruct((*batch, routing.bounds.data.shape[-1] - 1, *shape), x.data.dtype)

    def axes(self, *operands: Operand) -> Axes:
        return Axes(operands=named((), (("n",),)), results={0: (("n",), ()) if self.transposed else (("n",),)})

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        (routing, (x, y)), out = split(operands), Stack(self.result(*operands), transposed=self.transposed)
        if 0 in joint_batch(*operands):
            return jnp.zeros_like(out.data)
        problem = WeightGradient(x, y, routing.bounds, self.precision, out, rows=routing.tokens.data)
        return implementation(backend).weight_gradient(problem)

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        (routing, (x, y)), (x_batch, y_batch) = split(residuals), split(wanted)[1]
        w, joint = Stack(cotangent, transposed=self.transposed), joint_batch(*residuals)
        dx = None if x_batch is None else self.combine(routing, [y.data], [w.T], x.shape[0])
        dy = None if y_batch is None else self.dispatch(routing, x.data, w)
        found = [None if each is None else jnp.broadcast_to(each, joint + each.shape[-2:]) for each in (dx, dy)]
        return [*[None] * _FACTORS, *found]
