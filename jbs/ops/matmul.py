"""Matrix products of any mix of dense and block-sparse operands and result."""

import dataclasses
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision, PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jbs import backends, checks, padding
from jbs.array import BlockSparse, checked, checked_layout
from jbs.backends.operand import Operand, dense_result, joint_batch, sparse_result
from jbs.checks import Shape
from jbs.layout import Layout
from jbs.ops.division import Axes, product_axes
from jbs.ops.operation import Operation, Wanted, after_summing, apply, summed_axes
from jbs.ops.precision import resolve_precision


def matmul(
    a: BlockSparse | ArrayLike,
    b: BlockSparse | ArrayLike,
    *,
    out_layout: Layout | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Any:
    """Multiplies dense or block-sparse matrices, visiting only the blocks that count.

    Batch axes broadcast, and a dense vector is taken as in `jnp.matmul`. Sums are made in float32.

    Args:
        a: `[..., M, K]`, in float32, bfloat16 or float16.
        b: `[..., K, N]`, in the same dtype.
        out_layout: Computes only these blocks of the result.
        transpose_a: Whether `a` is given as `[..., K, M]`. Nothing is copied.
        transpose_b: Whether `b` is given as `[..., N, K]`.
        precision: For float32, as in `jnp.matmul`: a GPU uses TF32 below "highest".
        preferred_element_type: The result's dtype. By default, that of the operands.

    Returns:
        A BlockSparse on `out_layout` if that is given, a BlockSparse on `a.layout @ b.layout` if both
        operands are sparse, and a dense array otherwise.

    Example:
        >>> q = k = jnp.ones((64, 8))
        >>> band = jbs.layouts.banded((64, 64), 16, below=1, above=0)
        >>> scores = jbs.matmul(q, k, transpose_b=True, out_layout=band)
        >>> scores
        BlockSparse(float32[64, 64], block=(16, 16), nnz=7)
        >>> jbs.matmul(scores, k).shape
        (64, 8)
    """
    left, right = _operand("a", a, transpose_a), _operand("b", b, transpose_b)
    left = dataclasses.replace(left, data=checks.unless_weak(left.data, right.data))
    right = dataclasses.replace(right, data=checks.unless_weak(right.data, left.data))
    if left.data.dtype != right.data.dtype:
        raise TypeError(f"a and b must have one dtype, got {left.data.dtype} and {right.data.dtype}; use astype")
    dtype = left.data.dtype if preferred_element_type is None else jnp.dtype(preferred_element_type)
    checks.floating("preferred_element_type", dtype)

    vectors = tuple(axis for axis, x in ((-2, left), (-1, right)) if x.data.ndim == 1)
    if vectors and out_layout is not None:
        raise ValueError("out_layout needs a matrix result, but an operand is a vector; give it a second axis")
    left = Operand(left.data[None]) if -2 in vectors else left
    right = Operand(right.data[None]).T if -1 in vectors else right
    _check_fit(left, right, out_layout)

    if out_layout is None and left.layout is not None and right.layout is not None:
        out_layout = (left.layout.T if transpose_a else left.layout) @ (right.layout.T if transpose_b else right.layout)
    product = Product(backends.choice(), dtype, resolve_precision(precision))
    if vectors == (-1,):  # As a row, a vector joins the others that `vmap` brings into one matrix.
        return apply(product, right.T, left.T, Operand(None))[..., 0, :]
    result = apply(product, left, right, Operand(None, out_layout))
    return result.squeeze(vectors) if out_layout is None else BlockSparse(result, out_layout)


def _operand(name: str, x: BlockSparse | ArrayLike, transposed: bool) -> Operand:
    if isinstance(x, BlockSparse):
        operand = Operand(checked(name, x).blocks, x.layout, bool(transposed))
    else:
        operand = Operand(checks.dense_array(name, x, min_ndim=1), None, bool(transposed))
        checks.count(f"the longer side of {name}", max(operand.data.shape[-2:]))
    checks.floating(name, operand.data.dtype)
    return operand


def _check_fit(a: Operand, b: Operand, out_layout: Layout | None) -> None:
    out = Operand(None, None if out_layout is None else checked_layout("out_layout", out_layout))
    if a.shape[1] != b.shape[0]:
        raise ValueError(
            f"a's columns must match b's rows, but after any transposition a is {a.shape} and b is {b.shape}"
        )
    if out.is_sparse and out.shape != (a.shape[0], b.shape[1]):
        raise ValueError(f"out_layout must have the product's shape {(a.shape[0], b.shape[1])}, got {out.shape}")
    checks.broadcast_batches(a=a.data_batch, b=b.data_batch, out_layout=out.layout_batch)
    sides = (("a's columns", a.T, "b's rows", b), ("a's rows", a, "out_layout's rows", out))
    for name, x, other_name, other in (*sides, ("b's columns", b.T, "out_layout's columns", out.T)):
        if x.is_sparse and other.is_sparse and x.block[0] != other.block[0]:
            raise ValueError(f"{name} and {other_name} must have one block size, got {x.block[0]} and {other.block[0]}")


@dataclasses.dataclass(frozen=True)
class Product(Operation):
    """`a @ b`, on the layout of a third operand if it has one, and summed over some batch axes."""

    dtype: Any
    precision: Precision
    summed: tuple[int, ...] = ()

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

    def forward(self, routines: ModuleType, *operands: Operand) -> jax.Array:
        a, b, out = *operands[:2], self._describe(*operands)
        if 0 in (a.data.size, b.data.size, *a.shape, *b.shape, *joint_batch(*operands)):
            flags = padding.overflow(out.data_batch, a.layout, b.layout, out.layout)
            return padding.poison(jnp.zeros(out.data.shape, self.dtype), flags)
        if not (a.is_sparse or b.is_sparse or out.is_sparse):
            routines = backends.routines("xla", on_cuda=False)  # XLA's dense product is cuBLAS
        return routines.matmul(*folded(a, b, out), self.precision).reshape(out.data.shape)

    def residuals(self, result: jax.Array, *operands: Operand) -> Any:
        return *operands[:2], operands[2].layout

    def backward(self, residuals: Any, cotangent: jax.Array, wanted: Wanted) -> list[jax.Array | None]:
        a, b, out_layout = residuals
        g = Operand(cotangent.astype(a.data.dtype), out_layout)
        return [self._gradient(a, wanted[0], g, b.T), self._gradient(b, wanted[1], a.T, g), None]

    def _gradient(self, x: Operand, batch: Shape | None, left: Operand, right: Operand) -> jax.Array | None:
        """`left @ right`, stored as `x` is."""
        if batch is None:
            return None
        if x.transposed:
            left, right = right.T, left.T
        joint = joint_batch(x, left, right)
        product = Product(self.backend, x.data.dtype, self.precision, summed_axes(joint_batch(x), joint))
        gradient = apply(product, left, right, Operand(None, x.layout))
        # Along an axis that the forward pass summed and only `x` has, each matrix gets the same gradient.
        kept = after_summing(joint, product.summed)
        return jnp.broadcast_to(gradient, kept + gradient.shape[len(kept) :])


def folded(a: Operand, b: Operand, out: Operand) -> tuple[Operand, Operand, Operand]:
    """Merges the last batch axes into the rows of two dense matrices, if the third does not have them.

    A batch of inputs to one weight becomes one tall matrix, forward and backward, so that no tile is
    left mostly empty. The merge is a reshape, which copies nothing.
    """

    def merge(first: Operand, second: Operand, shared: Operand) -> tuple[Operand, Operand]:
        batch, theirs = first.data_batch, joint_batch(shared)
        theirs = (1,) * (len(batch) - len(theirs)) + theirs
        keep = len(batch)
        while keep and theirs[keep - 1] == 1 and batch[keep - 1] == second.data_batch[keep - 1]:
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
