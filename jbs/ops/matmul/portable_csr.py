"""Launches the kernels that multiply entry by entry, for small blocks and for dtypes that the tensor cores lack."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.base import checks
from jbs.core.derivative import summed_to
from jbs.core.operand import Operand, joint_batch, sum_dtype
from jbs.launch.describe import Batches
from jbs.launch.kernel import launch
from jbs.ops.common import csr, csr_config
from jbs.ops.common.csr_launch import in_rows
from jbs.ops.matmul import xla
from jbs.sparse import padding
from jbs_kernels.matmul.csr_sddmm import csr_sddmm_kernel


def matmul(
    a: Operand, b: Operand, out: Operand, precision: Precision, interleaved: int = 0, skips_zeros: bool = False
) -> jax.Array:
    """`a @ b`. `interleaved` is as in `in_rows`, for all the dense matrices. `skips_zeros` is as in `Matmul`."""
    if a.is_sparse + b.is_sparse + out.is_sparse > 1:
        return xla.matmul(a, b, out, precision, csr.segment_sum)
    if jnp.iscomplexobj(a.data):
        (a_real, a_imag), (b_real, b_imag) = ((_with(x, x.data.real), _with(x, x.data.imag)) for x in (a, b))
        out = _of_dtype(out, a_real.data.dtype)
        real = _product(a_real, b_real, out) - _product(a_imag, b_imag, out)
        return jax.lax.complex(real, _product(a_real, b_imag, out) + _product(a_imag, b_real, out))
    if a.data.dtype in checks.FLOATS or (wide := sum_dtype(a.data.dtype)) == a.data.dtype:
        return _product(a, b, out, interleaved, skips_zeros)
    a, b = (_with(x, x.data.astype(wide)) for x in (a, b))
    return xla.narrowed(_product(a, b, _of_dtype(out, wide)), out, a, b)


def linear(x: Operand, weight: Operand, out: Operand, bias: jax.Array, precision: Precision) -> jax.Array:
    return matmul(x, weight, out, precision) + bias


def spmm_gradients(a: Operand, b: Operand, g: Operand, interleaved: int) -> tuple[jax.Array, jax.Array]:
    """The blocks of `g @ b.T` on the layout of `a`, and `a.T @ g`. They share one gather of `g`."""
    db, da = csr.reduce_rows(a.T, b.data.dtype, dense=_row_major(g), partner=_row_major(b), interleaved=interleaved)
    return padding.poison(da.astype(a.data.dtype), padding.overflow(da.shape[:-3], a.layout)), db


def _with(x: Operand, data: jax.Array | jax.ShapeDtypeStruct) -> Operand:
    return dataclasses.replace(x, data=data)


def _of_dtype(out: Operand, dtype: jnp.dtype) -> Operand:
    return _with(out, jax.ShapeDtypeStruct(out.data.shape, dtype))


def _row_major(x: Operand) -> jax.Array:
    """A dense operand with contiguous rows. The kernels gather whole rows, so a transposed copy pays for itself."""
    return x.data.mT if x.transposed else x.data


def _product(a: Operand, b: Operand, out: Operand, interleaved: int = 0, skips_zeros: bool = False) -> jax.Array:
    if out.is_sparse:
        return _sddmm(Operand(_row_major(a)), Operand(_row_major(b.T)), out, interleaved)
    options = interleaved, skips_zeros
    return _spmm(a, b, out, *options) if a.is_sparse else _spmm(b.T, a.T, out, *options).mT


def _spmm(a: Operand, b: Operand, out: Operand, interleaved: int, skips_zeros: bool) -> jax.Array:
    dtype = out.data.dtype if joint_batch(a, b) == out.data_batch else sum_dtype(out.data.dtype)
    products = csr.reduce_rows(a, dtype, dense=_row_major(b), interleaved=interleaved, skips_zeros=skips_zeros)
    return summed_to(products, out.data_batch).astype(out.data.dtype)


def _sddmm(a: Operand, b: Operand, out: Operand, interleaved: int) -> jax.Array:
    """The stored entries of `a @ b.T`. With split-K, XLA sums the partial results."""
    batches, config, dtype = Batches.of(a, b, out), csr_config.for_sddmm(b, out), out.data.dtype
    entries = math.prod(out.data.shape[-3:])
    shape = (*out.data_batch, config.num_splits, entries)
    (a_data, a_rows), (b_data, b_rows) = (in_rows(x.data, batches, interleaved) for x in (a, b))
    parts = launch(
        csr_sddmm_kernel,
        a_data,
        b_data,
        out.coordinates,
        batches.overflow(out.layout),
        out=jax.ShapeDtypeStruct(shape, dtype if config.num_splits == 1 else sum_dtype(dtype)),
        programs=batches.matrices * config.num_splits * -(-entries // config.block_m),
        config=config,
        A=a_rows,
        B=b_rows,
        OUT=batches.describe(out),
        K=a.shape[1],
        SUMMED=batches.summed,
    )
    return (parts if config.num_splits == 1 else parts.sum(-2).astype(dtype)).reshape(out.data.shape)
