"""A product with a sparse weight, and a bias that a kernel can add before it stores the result."""

import dataclasses
import math
from types import ModuleType
from typing import Any

import jax
from jax.lax import PrecisionLike

from jbs import backends, checks
from jbs.array import BlockSparse
from jbs.backends.operand import Operand
from jbs.ops.matmul import Product, folded
from jbs.ops.operation import Wanted, apply, summed_axes
from jbs.ops.precision import resolve_precision


def linear(x: jax.Array, weight: BlockSparse, bias: jax.Array, precision: PrecisionLike) -> jax.Array:
    """`x @ weight + bias`, for `[..., K]`, `[K, N]` and `[N]` of one dtype."""
    checks.floating("inputs", x.dtype)
    if x.ndim == 1:
        return linear(x[None], weight, bias, precision)[0]
    checks.count("the number of rows of inputs", x.shape[-2])
    if bias.shape != weight.shape[-1:]:
        raise ValueError(f"bias must have shape {weight.shape[-1:]}, got {bias.shape}")
    operation = Linear(backends.choice(), x.dtype, resolve_precision(precision))
    return apply(operation, Operand(x), Operand(weight.blocks, weight.layout), Operand(bias[None]))


@dataclasses.dataclass(frozen=True)
class Linear(Product):
    """The third operand is the bias, as a matrix of one row."""

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        x, weight, bias = operands
        if math.prod(bias.data_batch) > 1 or 0 in (x.data.size, weight.data.size):
            return super().forward(routines, x, weight, Operand(None)) + bias.data
        out = Operand(self.result(*operands))
        return routines.linear(*folded(x, weight, out), bias.data, self.precision).reshape(out.data.shape)

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        gradients = super().backward(residuals, cotangent, wanted)
        if wanted[2] is not None:
            batch = summed_axes(wanted[2], cotangent.shape[:-2])
            gradients[2] = cotangent.sum([axis - 2 for axis in (*batch, 0)], keepdims=True)
        return gradients
