"""Spreads a value for each row, or for each column, over the stored blocks; and its gradient, a sum."""

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs import backends, checks, padding
from jbs.backends.operand import Operand, joint_batch, sparse_result
from jbs.ops.matmul import Product
from jbs.ops.operation import Operation, Wanted, apply


def line_sums(backend: backends.Choice, x: Operand) -> jax.Array:
    """`[..., M, 1]` sums of the rows of `x`. As a product, they are added in one fixed order."""
    dtype = x.data.dtype
    if dtype not in checks.FLOATS:
        raise TypeError(f"the gradient of a row or column factor needs float32, bfloat16 or float16, got {dtype}")
    ones = Operand(jnp.ones((1, x.shape[1]), dtype)).T
    return apply(Product(backend, dtype, Precision.HIGHEST), x, ones, Operand(None))


@dataclasses.dataclass(frozen=True)
class Spread(Operation):
    """Blocks on the second operand's layout whose row `i` holds entry `i` of a `[..., M, 1]` operand.

    If the second operand is transposed, column `i` holds it. Plain JAX serves every backend, since
    XLA fuses the gather into whatever reads it. Its own gradient would add with atomics on a GPU.
    """

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        return sparse_result(joint_batch(*operands), operands[1].pattern, operands[0].data.dtype).data

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        (values, out), result = operands, self.result(*operands)
        index = padding.positions(out.pattern, result.ndim)[out.transposed]
        flat = index.reshape((*index.shape[:-3], -1))
        lines = values.data[..., 0] if out.shape[0] else jnp.zeros((*values.data_batch, 1), result.dtype)
        taken = jnp.take_along_axis(lines, flat, axis=-1, mode="clip")
        taken = taken.reshape(taken.shape[:-1] + index.shape[-3:])
        return padding.clean(jnp.broadcast_to(taken, result.shape), out.pattern)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return operands[1]

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        return [line_sums(self.backend, dataclasses.replace(residuals, data=cotangent)), None]
