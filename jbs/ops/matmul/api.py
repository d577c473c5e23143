"""The public `matmul`: SpMM, SDDMM or SpGEMM, depending on which of the operands and the result are block-sparse."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jbs.base import checks
from jbs.core import backends
from jbs.core.operand import Operand
from jbs.core.operation import apply
from jbs.core.precision import resolve_precision
from jbs.ops.matmul.operations import Linear, Matmul
from jbs.sparse.array import BlockSparse, checked, checked_layout
from jbs.sparse.layout import Layout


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
    """Multiplies dense or block-sparse matrices, visiting only the blocks that contribute to the result.

    Batch axes broadcast, and a dense vector is treated as in `jnp.matmul`. Products accumulate in at least 32 bits.

    Args:
        a: `[..., M, K]`, of real or complex floats, integers or booleans.
        b: `[..., K, N]`, in the same dtype.
        out_layout: Computes only these blocks of the result.
        transpose_a: Whether `a` is given as `[..., K, M]`. Nothing is copied.
        transpose_b: Whether `b` is given as `[..., N, K]`.
        precision: For float32, as in `jnp.matmul`: a GPU uses TF32 below "highest", for blocks of 16 and up.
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
    left, right = _unless_weak(left, right), _unless_weak(right, left)
    if (given := left.data.dtype) != right.data.dtype:
        is_mixed = jnp.iscomplexobj(left.data) != jnp.iscomplexobj(right.data)
        advice = "convert the real one to the complex dtype" if is_mixed else "use astype"
        raise TypeError(f"a and b must have one dtype, got {given} and {right.data.dtype}; {advice}")
    dtype = given if preferred_element_type is None else _checked_result_dtype(preferred_element_type, given)
    computed = dtype
    if dtype != given and not (dtype in checks.FLOATS and given in checks.FLOATS):
        is_narrower = _kind(dtype) == _kind(given) and dtype.itemsize < given.itemsize
        computed = given if is_narrower and jnp.issubdtype(given, jnp.inexact) else dtype  # Integers wrap either way.
        left, right = (dataclasses.replace(x, data=x.data.astype(computed)) for x in (left, right))

    vector_axes = tuple(axis for axis, x in ((-2, left), (-1, right)) if x.data.ndim == 1)
    if vector_axes and out_layout is not None:
        raise ValueError("out_layout needs a matrix result, but an operand is a vector; give it a second axis")
    left = Operand(left.data[None]) if -2 in vector_axes else left
    right = Operand(right.data[None]).T if -1 in vector_axes else right
    _check_shapes(left, right, out_layout)

    if out_layout is None and left.layout is not None and right.layout is not None:
        out_layout = (left.layout.T if transpose_a else left.layout) @ (right.layout.T if transpose_b else right.layout)
    product = Matmul(backends.choice(), computed, resolve_precision(precision))
    if vector_axes == (-1,):  # Make the vector a row, so that a batch of them from `vmap` folds into one matrix.
        return apply(product, right.T, left.T, Operand(None))[..., 0, :].astype(dtype)
    result = apply(product, left, right, Operand(None, out_layout)).astype(dtype)
    return result.squeeze(vector_axes) if out_layout is None else BlockSparse(result, out_layout)


def _operand(name: str, x: BlockSparse | ArrayLike, transposed: bool) -> Operand:
    if isinstance(x, BlockSparse):
        operand = Operand(checked(name, x).blocks, x.layout, bool(transposed))
    else:
        operand = Operand(checks.dense_array(name, x, min_ndim=1), None, bool(transposed))
        checks.count(f"the longer side of {name}", max(operand.data.shape[-2:]))
    checks.arithmetic(name, operand.data.dtype)
    return operand


def _kind(dtype: jnp.dtype) -> int:
    """Ranks booleans, integers, floats and complex numbers, each of which can stand for those before it."""
    kinds: tuple[Any, ...] = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating
    return next(rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))


def _unless_weak(x: Operand, other: Operand) -> Operand:
    """Gives a weakly typed operand the dtype of the other, unless that would cut off fractions or imaginary parts."""
    if _kind(x.data.dtype) > _kind(other.data.dtype):
        return x
    return dataclasses.replace(x, data=checks.unless_weak(x.data, other.data))


def _checked_result_dtype(preferred: DTypeLike, given: jnp.dtype) -> jnp.dtype:
    dtype = checks.as_dtype("preferred_element_type", preferred)
    checks.arithmetic("preferred_element_type", dtype)
    if _kind(dtype) < _kind(given):
        raise TypeError(f"preferred_element_type must be able to hold a product in {given}, got {dtype}")
    if dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise TypeError(f"preferred_element_type is {dtype}, which needs jax.enable_x64() or JAX_ENABLE_X64=1")
    return dtype


def _check_shapes(a: Operand, b: Operand, out_layout: Layout | None) -> None:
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


def linear(x: jax.Array, weight: BlockSparse, bias: jax.Array, precision: PrecisionLike) -> jax.Array:
    """`x @ weight + bias`, for `[..., K]`, `[K, N]` and `[N]` of one dtype."""
    checks.arithmetic("inputs", x.dtype)
    if x.ndim == 1:
        return linear(x[None], weight, bias, precision)[0]
    checks.count("the number of rows of inputs", x.shape[-2])
    if bias.shape != weight.shape[-1:]:
        raise ValueError(f"bias must have shape {weight.shape[-1:]}, got {bias.shape}")
    operation = Linear(backends.choice(), x.dtype, resolve_precision(precision))
    return apply(operation, Operand(x), Operand(weight.blocks, weight.layout), Operand(bias[None]))
