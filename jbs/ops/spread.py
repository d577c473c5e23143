"""Spreads a value for each row, or for each column, over the stored blocks; and its gradient, a sum."""

import dataclasses
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs import backends, checks, padding
from jbs.backends.operand import Operand, joint_batch, sparse_result
from jbs.checks import Shape
from jbs.ops.matmul import Product
from jbs.ops.operation import Operation, Wanted, apply


def spread(backend: backends.Choice, values: jax.Array, out: Operand) -> jax.Array:
    """Blocks on the layout of `out` whose row `i` holds entry `i` of `[..., M, 1]` values.

    If `out` is transposed, column `i` holds it.
    """
    operation, source = Spread(backend), Operand(values)
    if values.dtype in checks.FLOATS:
        return apply(operation, source, out)
    shape = operation.result(source, out).shape  # No product takes this dtype, so the gradient is JAX's own.
    return _gathered(Operand(padding.with_rank(values, len(shape) - 1)), out, shape)


def _gathered(values: Operand, out: Operand, shape: Shape) -> jax.Array:
    index = padding.positions(out.pattern, len(shape))[out.transposed]
    flat = index.reshape((*index.shape[:-3], math.prod(index.shape[-3:])))
    lines = values.data[..., 0] if out.shape[0] else jnp.zeros((*values.data_batch, 1), values.data.dtype)
    taken = jnp.take_along_axis(lines, flat, axis=-1, mode="clip")
    return padding.clean(jnp.broadcast_to(taken.reshape(taken.shape[:-1] + index.shape[-3:]), shape), out.pattern)


def line_sums(backend: backends.Choice, x: Operand) -> jax.Array:
    """`[..., M, 1]` sums of the rows of `x`. As a product, they are added in one fixed order."""
    dtype = x.data.dtype
    ones = Operand(jnp.ones((1, x.shape[1]), dtype)).T
    return apply(Product(backend, dtype, Precision.HIGHEST), x, ones, Operand(None))


@dataclasses.dataclass(frozen=True)
class Spread(Operation):
    """`spread`, with a gradient that uses no atomics.

    Plain JAX serves every backend, since XLA fuses the gather into whatever reads it.
    """

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        return sparse_result(joint_batch(*operands), operands[1].pattern, operands[0].data.dtype).data

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        return _gathered(operands[0], operands[1], self.result(*operands).shape)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[1]

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        return [line_sums(self.backend, dataclasses.replace(residuals, data=cotangent)), None]
