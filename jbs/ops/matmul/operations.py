"""The `Operation`s for SpMM, SDDMM and SpGEMM, and their gradients, which are again products of these kinds."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.core.backends import Backend
from jbs.core.operand import Operand, dense_result, joint_batch, sparse_result
from jbs.core.operation import Operation, Wanted, after_summing, apply, product_rule, summed_axes
from jbs.core.sharding_rule import Axes, product_axes
from jbs.ops.matmul.dispatch import implementation, interleaved_matmul
from jbs.sparse import padding


@dataclasses.dataclass(frozen=True)
class Matmul(Operation):
    """`a @ b`, summed over the batch axes in `summed`. If the third operand has a layout, the result has it too.

    `interleaved` changes no result. It says that the caller holds that many of the last batch axes inside the rows of
    the dense matrices, as attention holds heads, so that the kernels for small blocks can read and write them there.
    """

    dtype: Any
    precision: Precision
    summed: tuple[int, ...] = ()
    interleaved: int = 0
    checkpoint_name = "jbs.matmul"

    def _describe(self, a: Operand, b: Operand, out: Operand) -> Operand:
        batch = after_summing(joint_batch(a, b, out), self.summed)
        if out.layout is None:
            return dense_result(batch, (a.shape[0], b.shape[1]), self.dtype)
        return sparse_result(batch, out.layout, self.dtype)

    def result(self, *operands: Operand) -> jax.ShapeDtypeStruct:
        return self._describe(*operands).data

    def axes(self, *operands: Operand) -> Axes:
        a, b, out = product_axes(*zip(operands, ("mk", "kn", "mn"), strict=True))
        return Axes(operands={0: a, 1: b}, results={0: out})

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        a, b, out = *operands[:2], self._describe(*operands)
        if 0 in (a.data.size, b.data.size, *a.shape, *b.shape, *joint_batch(*operands)):
            flags = padding.overflow(out.data_batch, a.layout, b.layout, out.layout)
            return padding.poison(jnp.zeros(out.data.shape, self.dtype), flags)
        if not (a.is_sparse or b.is_sparse or out.is_sparse):
            backend = "xla"  # XLA's dense product is cuBLAS
        if self.interleaved:
            return interleaved_matmul(backend, self.interleaved)(a, b, out, self.precision)
        multiply = implementation(backend, a, b, out).matmul
        return multiply(*fold_batch_into_rows(a, b, out), self.precision).reshape(out.data.shape)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return *operands[:2], operands[2].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        a, b, out_layout = residuals
        g = Operand(cotangent.astype(a.data.dtype), out_layout)
        return [self._gradient(a, wanted[0], g, b.T), self._gradient(b, wanted[1], a.T, g), None]

    def tangent(self, residuals: Any, tangents: Sequence[jax.Array | None]) -> jax.Array:
        """Transposing `backward` would round it to the operands' dtype, which may be narrower than the result's."""
        product = Matmul(self.backend, self.dtype, self.precision, self.summed, self.interleaved)
        out = Operand(None, residuals[2])
        terms = product_rule(lambda a, b: apply(product, a, b, out), residuals, tangents)
        return functools.reduce(operator.add, terms if tangents[2] is None else [*terms, tangents[2]])

    def is_linear(self, operands: set[int]) -> bool:
        return not operands >= {0, 1}

    def _gradient(self, x: Operand, batch: Shape | None, left: Operand, right: Operand) -> jax.Array | None:
        """The gradient of `x`: `left @ right` with the layout and transposition of `x`, or None if it is not wanted."""
        if batch is None:
            return None
        if x.transposed:
            left, right = right.T, left.T
        joint = joint_batch(x, left, right)
        product = Matmul(
            self.backend, x.data.dtype, self.precision, summed_axes(joint_batch(x), joint), self.interleaved
        )
        gradient = apply(product, left, right, Operand(None, x.layout))
        # Along an axis that the forward pass summed and only `x` has, each matrix gets the same gradient.
        kept = after_summing(joint, product.summed)
        return jnp.broadcast_to(gradient, kept + gradient.shape[len(kept) :])


def fold_batch_into_rows(a: Operand, b: Operand, out: Operand) -> tuple[Operand, Operand, Operand]:
    """Folds the last batch axes into the rows of two dense matrices, if the third matrix broadcasts along those axes.

    A batch of inputs to one weight thus becomes one tall matrix, in both the forward and the backward pass, so that no
    tile is left mostly empty. The fold is a reshape, which copies nothing.
    """

    def merge(first: Operand, second: Operand, shared: Operand) -> tuple[Operand, Operand]:
        batch, shared_batch = first.data_batch, joint_batch(shared)
        shared_batch = (1,) * (len(batch) - len(shared_batch)) + shared_batch
        keep = len(batch)
        while keep and shared_batch[keep - 1] == 1 and batch[keep - 1] == second.data_batch[keep - 1]:
            keep -= 1
        height = math.prod(batch[keep:]) * first.data.shape[-2]
        if height > checks.MAX_EXTENT:
            return first, second

        def reshape(x: Operand) -> Operand:
            shape = (*x.data_batch[:keep], *(1,) * (len(batch) - keep), height, x.data.shape[-1])
            data = jax.ShapeDtypeStruct(shape, x.data.dtype) if x is out else x.data.reshape(shape)
            return Operand(data, None, x.transposed)

        return reshape(first), reshape(second)

    if not (a.is_sparse or out.is_sparse or a.transposed):
        a, out = merge(a, out, b)
    elif not (a.is_sparse or b.is_sparse or b.transposed) and a.transposed:
        a, b = merge(a, b, out)
    return a, b, out


@dataclasses.dataclass(frozen=True)
class Linear(Matmul):
    """`x @ weight + bias`. The third operand is the bias, as a matrix of one row."""

    def forward(self, backend: Backend, *operands: Operand) -> jax.Array:
        x, weight, bias = operands
        if math.prod(bias.data_batch) > 1 or 0 in (x.data.size, weight.data.size):
            return super().forward(backend, x, weight, Operand(None)) + bias.data
        out = Operand(self.result(*operands))
        return (
            implementation(backend, x, weight)
            .linear(*fold_batch_into_rows(x, weight, out), bias.data, self.precision)
            .reshape(out.data.shape)
        )

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        gradients = super().backward(residuals, cotangent, wanted)
        if wanted[2] is not None:
            batch = summed_axes(wanted[2], cotangent.shape[:-2])
            gradients[2] = cotangent.sum([axis - 2 for axis in (*batch, 0)], keepdims=True)
        return gradients
