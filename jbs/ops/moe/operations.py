"""The `Operation` for the experts' two layers, with the activation in the first one's epilogue."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbs.core.backends import Backend
from jbs.core.operand import Operand, joint_batch
from jbs.core.operation import Wanted, apply, summed_axes
from jbs.core.sharding_rule import Axes
from jbs.ops.moe.activation import Activation
from jbs.ops.moe.products import Routed, alike, combined, named, split
from jbs.ops.moe.routing import Routing
from jbs.ops.ragged_dot.dispatch import implementation
from jbs.ops.ragged_dot.operations import RaggedDotWeightGradient
from jbs.ops.ragged_dot.problem import Product


class _Inputs(NamedTuple):
    routing: Routing
    x: Any
    weights: Any  # one for each row
    down: Any
    matrices: Sequence[Any]  # gate, if there is one, and up
    biases: Sequence[Any]  # none, or one for each of those


@dataclasses.dataclass(frozen=True)
class Experts(Routed):
    """Gives the tokens' weighted sums and, if the activation `saves`, the first layer's products.

    The backward pass keeps only those products. It recomputes the activation, and gathers the tokens again.
    """

    activation: Activation
    sides: int  # the number of matrices in the first layer
    checkpoint_name = "jbs.moe"

    def _named(self, operands: Sequence[Any]) -> _Inputs:
        routing, (x, weights, down, *rest) = split(operands)
        return _Inputs(routing, x, weights, down, rest[: self.sides], rest[self.sides :])

    def result(self, *operands: Operand) -> Any:
        inputs, batch = self._named(operands), joint_batch(*operands)
        rows, dtype = inputs.weights.data.shape[-1], inputs.x.data.dtype
        products = [jax.ShapeDtypeStruct((*batch, rows, inputs.down.shape[0]), dtype)] * self.sides
        return jax.ShapeDtypeStruct((*batch, *inputs.x.shape), dtype), products * self.activation.saves

    def axes(self, *operands: Operand) -> Axes:
        inputs, last = self._named(operands), (("n",),)
        names = named((), (), (("n",), ()), *[last] * (self.sides + len(inputs.biases)))
        return Axes(operands=names, results=dict.fromkeys((1, 2), last))

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        routing, x, weights, down, matrices, biases = self._named(operands)
        problem = Product(
            [x],
            alike(matrices),
            routing.bounds,
            self.precision,
            x.data.dtype,
            rows=routing.tokens.data,
            biases=[bias.data for bias in alike(biases)],
            epilogue=self.activation,
            row_values=[weights.data],
            fills=self.activation.saves,
        )
        (*products, hidden), _ = implementation(backend).product(problem)
        y = combined(backend, routing, [Operand(hidden)], [down], x.shape[0], self.precision)
        return y, [jnp.broadcast_to(each, y.shape[:-2] + each.shape[-2:]) for each in products]

    def before_backward(self, wanted: Wanted) -> "Experts":
        return dataclasses.replace(self, activation=dataclasses.replace(self.activation, saves=True))

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands, result[1]

    def is_linear(self, operands: set[int]) -> bool:
        return False

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        (operands, products), (dy, of_products), batches = residuals, cotangent, self._named(wanted)
        routing, x, weights, down, matrices, biases = self._named(operands)
        dtype, weights = x.data.dtype, jnp.broadcast_to(weights.data[..., None], (*products[0].shape[:-1], 1))
        hidden, pullback = jax.vjp(self.activation.of, *products, weights)
        *d_products, d_weights = pullback(self.dispatch(routing, dy, down.T).astype(jnp.float32))
        if of_products:
            d_products = [first + second for first, second in zip(d_products, of_products, strict=True)]

        def bias_gradient(d_product: jax.Array, bias: Operand, batch: Any) -> jax.Array | None:
            if batch is None:
                return None
            summed, ones = summed_axes(batch, d_product.shape[:-2]), Operand(jnp.ones_like(weights, dtype))
            sums = RaggedDotWeightGradient(self.backend, bias.data.dtype, jax.lax.Precision.HIGHEST, summed)
            return apply(sums, ones, Operand(d_product), routing.bounds)[..., 0, :]

        return [
            *[None] * len(routing),
            None if batches.x is None else self.combine(routing, d_products, [w.T for w in matrices], x.shape[0]),
            d_weights[..., 0],
            self.outer(routing, dy, hidden.astype(dtype), down.T, batches.down),
            *(self.outer(routing, x.data, *each) for each in zip(d_products, matrices, batches.matrices, strict=True)),
            *(bias_gradient(*each) for each in zip(d_products, biases, batches.biases, strict=False)),
        ]
