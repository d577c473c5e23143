"""An operation's derivative at one point, as a linear map from its operands' tangents to its result's.

Reverse mode transposes the map, which runs the operation's `backward`. Forward mode applies it, which runs the
operation's `tangent` or, if it has none, the transpose of its `backward`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jbs.base.checks import Shape
from jbs.core.linear import Arrays, LinearMap

type Wanted = tuple[Shape | None, ...]


@dataclasses.dataclass(frozen=True)
class Derivative(LinearMap):
    """The constants are the leaves of the residuals, and the inputs are the tangents of the `wanted` operands' data.

    Attributes:
        residuals, result: The structures of those pytrees.
        types: The tangent type of each leaf of the result. Integers have no tangent, so the map leaves them out.
    """

    operation: Any
    wanted: Wanted
    residuals: Any
    result: Any
    types: tuple[Any, ...]

    def tangents(self, constants: Arrays, inputs: Arrays) -> list[Any]:
        """The tangent of each leaf of the result."""
        return self._with_zeros(self(constants, inputs, self._inexact(self.types)))

    def apply(self, constants: Arrays, inputs: Arrays) -> Arrays:
        given = iter(inputs)
        tangents = [None if batch is None else next(given) for batch in self.wanted]
        result = self.operation.tangent(self.residuals.unflatten(constants), tangents)
        types = self._inexact(self.types)
        if result is not None:
            return [jnp.broadcast_to(x, like.shape) for x, like in zip(jax.tree.leaves(result), types, strict=True)]

        def backward(cotangents: Arrays) -> list[jax.Array]:
            pairs = zip(self.transpose(constants, cotangents), inputs, strict=True)
            return [jnp.zeros_like(like) if x is None else x for x, like in pairs]

        return jax.linear_transpose(backward, [ad.instantiate_zeros(ad.Zero(x)) for x in types])(list(inputs))[0]

    def transpose(self, constants: Arrays, cotangents: Arrays) -> list[jax.Array | None]:
        cotangent = self.result.unflatten(map(ad.instantiate_zeros, self._with_zeros(cotangents)))
        gradients = gradients_of(self.operation, self.residuals.unflatten(constants), cotangent, self.wanted)
        return [x for x, batch in zip(gradients, self.wanted, strict=True) if batch is not None]

    def _inexact(self, types: Sequence[Any]) -> list[Any]:
        return [x for x in types if x.dtype != jax.dtypes.float0]

    def _with_zeros(self, inexact: Arrays) -> list[Any]:
        given = iter(inexact)
        return [ad.Zero(x) if x.dtype == jax.dtypes.float0 else next(given) for x in self.types]


def gradients_of(operation: Any, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
    """Runs the operation's `backward`, and sums each wanted gradient down to its operand's batch shape."""
    pairs = zip(operation.backward(residuals, cotangent, wanted), wanted, strict=True)
    return [None if gradient is None or batch is None else summed_to(gradient, batch) for gradient, batch in pairs]


def summed_to(values: jax.Array, shape: Shape) -> jax.Array:
    """Undoes broadcasting: sums the leading axes of `values` along which `shape` has another size, which is 1."""
    axes = [axis for axis, size in enumerate(shape) if size != values.shape[axis]]
    return values.sum(axes, keepdims=True) if axes else values
