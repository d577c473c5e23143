"""The `Operation`s for SpMM, SDDMM and SpGEMM, and their gradients, which are again products of these kinds."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.core.backends import Backend
from jbs.core.operand import Operand, dense_result, has_small_blocks, joint_batch, sparse_result
from jbs.core.operation import Operation, Wanted, after_summing, apply, product_rule, summed_axes
from jbs.core.sharding_rule import Axes, product_axes
from jbs.ops.matmul.dispatch import csr_kernels, implementation
from jbs.ops.matmul.xla_zeros import skipping_zeros
from jbs.sparse import padding


@dataclasses.dataclass(frozen=True)
class Matmul(Operation):
    """`a @ b`, summed over the batch axes in `summed`. If the third operand has a layout, the result has it too.

    `interleaved` changes no result. It says that the caller holds that many of the last batch axes inside the rows of
    the dense matrices, as attention holds heads, so that the kernels for small blocks can read and write them there.

    With `skips_zeros`, a stored zero passes on no NaN of a dense factor, here or in the derivatives.
    """

    dtype: Any
    precision: Precision
    summed: tuple[int, ...] = ()
    interleaved: int = 0
    skips_zeros: bool = False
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
        if self.skips_zeros and a.is_sparse != b.is_sparse and backend == "xla":
            plain = dataclasses.replace(self, skips_zeros=False)
            return skipping_zeros(lambda a, b: plain.forward(backend, a, b, operands[2]), a, b)
        if (self.interleaved or self.skips_zeros) and backend != "xla":
            return csr_kernels().matmul(a, b, out, self.precision, self.interleaved, self.skips_zeros)
        multiply = implementation(backend, a, b, out).matmul
        return multiply(*fold_batch_into_rows(a, b, out), self.precision).reshape(out.data.shape)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return *operands[:2], operands[2].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        a, b, out_layout = residuals
        g = Operand(cotangent.astype(a.data.dtype), out_layout)
        if None not in wanted[:2] and not (self.summed or self.skips_zeros):
            both = SpmmGradients(self.backend, self.precision, self.interleaved)
            if both.pays(a, b, g):
                da, db = apply(both, a, b, g)
                return [da, db.mT if b.transposed else db, None]
            if both.pays(b.T, a.T, g.T):
                db, da = apply(both, b.T, a.T, g.T)
                return [da if a.transposed else da.mT, db, None]
        return [self._gradient(a, wanted[0], g, b.T), self._gradient(b, wanted[1], a.T, g), None]

    def tangent(self, residuals: Any, tangents: Sequence[jax.Array | None]) -> jax.Array:
        """Transposing `backward` would round it to the operands' dtype, which may be narrower than the result's."""
        product = Matmul(self.backend, self.dtype, self.precision, self.summed, self.interleaved, self.skips_zeros)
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
        summed = summed_axes(joint_batch(x), joint)
        product = Matmul(self.backend, x.data.dtype, self.precision, summed, self.interleaved, self.skips_zeros)
        gradient = apply(product, left, right, Operand(None, x.layout))
        # Along an axis that the forward pass summed and only `x` has, each matrix gets the same gradient.
        kept = after_summing(joint, product.summed)
        return jnp.broadcast_to(gradient, kept + gradient.shape[len(kept) :])


@dataclasses.dataclass(frozen=True)
class SpmmGradients(Operation):
    """The gradients of a sparse `a` times a dense `b`, for a cotangent `g`: blocks of `g @ b.T`, and `a.T @ g`."""

    precision: Precision
    interleaved: int

    @staticmethod
    def pays(a: Operand, b: Operand, g: Operand) -> bool:
        """Whether one pass beats two.

        It stores a partial result for each entry and slice of the columns, and then scatters those to their slots. That
        costs as much as it saves unless the rows are wide, and there is only one matrix.
        """
        if b.is_sparse or g.is_sparse or not has_small_blocks(a) or jnp.iscomplexobj(a.data):
            return False
        return 256 <= b.shape[1] * b.data.dtype.itemsize <= 512 and math.prod(joint_batch(a, b, g)) == 1

    def _products(self, a: Operand, b: Operand, g: Operand) -> list[tuple[Matmul, tuple[Operand, ...]]]:
        product = Matmul(self.backend, a.data.dtype, self.precision, (), self.interleaved)
        # Each product lacks one operand, so the cotangent is given all the batch axes.
        g = dataclasses.replace(g, data=jnp.broadcast_to(g.data, joint_batch(a, b, g) + g.data.shape[-2:]))
        factors = (b, g.T) if a.transposed else (g, b.T)
        return [(product, (*factors, Operand(None, a.layout))), (product, (a.T, g, Operand(None)))]

    def result(self, *operands: Operand) -> Any:
        (a, b, _), batch = operands, joint_batch(*operands)
        return sparse_result(batch, a.pattern, a.data.dtype).data, dense_result(batch, b.shape, a.data.dtype).data

    def axes(self, *operands: Operand) -> Axes:
        a, b, g = product_axes(*zip(operands, ("mk", "kn", "mn"), strict=True))
        return Axes(operands={0: a, 1: b, 2: g}, results={0: a, 1: operands[1].oriented(b)})

    def forward(self, backend: Backend, *operands: Operand) -> Any:
        if backend == "xla" or any(0 in (x.data.size, *x.shape) for x in operands):
            return [product.forward(backend, *factors) for product, factors in self._products(*operands)]
        return csr_kernels().spmm_gradients(*operands, self.interleaved)

    def decomposition(self, wanted: Wanted, *operands: Operand) -> Callable[..., Any]:
        return lambda *given: [apply(product, *factors) for product, factors in self._products(*given)]

    def is_linear(self, operands: set[int]) -> bool:
        return operands == {2}

    def residuals(self, result: Any, *operands: Operand) -> Any:
        return operands

    def backward(self, residuals: Any, cotangent: Any, wanted: Wanted) -> list[jax.Array | None]:
        """Only a transpose in `g` comes here. It is the tangent of `a @ b`."""
        a, b, g = residuals
        product = Matmul(self.backend, a.data.dtype, self.precision, (), self.interleaved)
        tangents = cotangent[0], cotangent[1].mT if b.transposed else cotangent[1]
        tangent = product.tangent((a, b, None), (*tangents, None))
        return [None, None, tangent.mT if g.transposed else tangent]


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
