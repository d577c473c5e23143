"""Launches the kernel that reduces rows entry by entry, which products, row operations and ordered sums share."""

import dataclasses
import functools
import itertools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.core.operand import Operand, joint_batch, sum_dtype
from jbs.launch.describe import Batches
from jbs.launch.kernel import Mixed, launch
from jbs.ops.common import csr_config
from jbs.sparse import block_csr, padding
from jbs.sparse.layout import Layout
from jbs_kernels.common.csr import csr_reduce_kernel
from jbs_kernels.common.specs import CsrReduction, Rows


def reduce_rows(
    a: Operand,
    dtype: Any,
    *,
    dense: jax.Array | None = None,
    factor: jax.Array | None = None,
    shifts: jax.Array | None = None,
    maximum: bool = False,
    interleaved: int = 0,
    partner: jax.Array | None = None,
) -> Any:
    """The sum or maximum of each row of `a`, as `[..., rows, 1]`. See `in_native_dtypes` for the dtypes that it takes.

    Args:
        a: A sparse matrix. If it has no data, its entries are 1.
        dtype: The result's.
        dense: `[..., columns, N]`. The result is then `a @ dense`.
        factor: Blocks of the same shape as those of `a`, to multiply them by.
        shifts: `[..., rows, 1]`, with the whole batch shape. An entry `x` then counts as `exp(x - shift)`.
        maximum: Whether to take the maximum.
        interleaved: As in `in_rows`, for the dense matrices and the result.
        partner: `[..., rows, N]`. The blocks of `partner @ dense.T` on the layout of `a` are then a second result.
    """
    operands = [a, *(Operand(x) for x in (partner, dense) if x is not None)]
    batch, width = joint_batch(*operands), 1 if dense is None else dense.shape[-1]
    batches, itemsize = Batches(batch, batch), operands[-1].data.dtype.itemsize
    config = csr_config.for_rows(a, dense)
    sizes = csr_config.piece_sizes(a, config)
    spans = tuple(itertools.accumulate(sizes, operator.mul, initial=1))
    heights = (a.shape[0], *(-(-a.pattern.capacity // span) * a.block[0] for span in spans[1:]))
    checks.count("the number of pieces in the matrix's rows", max(heights))
    values, in_order = tuple(x for x in (a.data, factor) if x is not None), not a.transposed
    if a.transposed and values and width > config.block_n:  # Each slice of columns would gather the values again.
        slots = padding.with_rank(a.csr[2], a.data.ndim - 2)[..., None, None]
        values, in_order = (jnp.take_along_axis(a.data, slots, -3, mode="clip"),), True
    (dense, dense_rows), (partner, partner_rows) = (
        (None, None) if x is None else in_rows(x, batches, interleaved) for x in (dense, partner)
    )
    out, out_rows = in_rows(jnp.empty((*batch, a.shape[0], width), dtype), batches, interleaved)
    matrix = batches.describe(dataclasses.replace(a, data=values[0] if values else None))
    spec = CsrReduction(matrix, in_order, dense_rows, partner_rows, out_rows, width, maximum, sizes, spans, heights)
    slices = -(-width // config.block_n)
    results: list[jax.Array] = []
    dots = None if partner is None else jnp.zeros((*batch, slices, *a.data.shape[-3:]), sum_dtype(dtype))
    for level in (*range(1, len(heights)), 0):
        own = csr_config.for_pieces(config, itemsize) if level else config
        shape = (*batch, heights[level], width) if level else out.shape
        fresh = jax.ShapeDtypeStruct(shape, sum_dtype(dtype) if level else dtype)
        run = functools.partial(
            launch,
            csr_reduce_kernel,
            *(values, dense, shifts, partner, a.csr, a.coordinates[0], tuple(results)),
            None if level else batches.overflow(a.layout),
            programs=batches.matrices * -(-heights[level] // own.block_m) * slices,
            config=own,
            SPEC=spec,
            LEVEL=level,
        )
        dots, result = (dots, run(None, out=fresh)) if dots is None or level > 1 else run(out=Mixed(dots, fresh))
        results.append(result)
    rows = jnp.moveaxis(results[-1], -2 - interleaved, -2)
    return rows if dots is None else (rows, _in_slots(dots.sum(-4), a))


def _in_slots(blocks: jax.Array, a: Operand) -> jax.Array:
    """Moves blocks from the order of the rows of `a` to their slots."""

    @functools.partial(jnp.vectorize, signature="(c,m,n),(c)->(c,m,n)")
    def scattered(blocks: jax.Array, slots: jax.Array) -> jax.Array:
        return (
            jnp.empty_like(blocks).at[slots].set(blocks, unique_indices=True, mode="drop", wrap_negative_indices=False)
        )

    return scattered(blocks, padding.with_rank(a.csr[2], blocks.ndim - 2)) if a.transposed else blocks


def in_rows(x: jax.Array, batches: Batches, interleaved: int) -> tuple[jax.Array, Rows]:
    """Dense `[..., M, N]` matrices as a kernel takes them: with their last `interleaved` batch axes after `M`.

    A caller that holds `[tokens, heads, size]` transposes it to make the heads a batch axis. XLA cancels that transpose
    against this one, so the kernel reads the array in place.
    """
    (height, width), inner = x.shape[-2:], math.prod(x.shape[-2 - interleaved : -2])
    starts = tuple(
        (divisor, size, stride * width * (1 if stride < inner else height))
        for divisor, size, stride in batches.map_to(x.shape[:-2])
    )
    return jnp.moveaxis(x, -2, -2 - interleaved), Rows(starts, inner * width, x.size > checks.MAX_EXTENT)


def in_native_dtypes(fn: Any, x: jax.Array) -> jax.Array:
    """Applies a linear `fn` to `x` in dtypes that the kernels compute in: by real parts, and with integers widened."""
    if jnp.iscomplexobj(x):
        return jax.lax.complex(fn(x.real), fn(x.imag))
    return fn(x if x.dtype in checks.FLOATS else x.astype(sum_dtype(x.dtype)))


def segment_sum(values: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """Sums `[n, width]` values into `count` rows, in a fixed order. A negative segment is dropped.

    This is the product with the transpose of a matrix that has a 1 in each row.
    """
    checks.count("the number of terms to sum", len(values))
    checks.count("the number of sums", count, checks.MAX_EXTENT - 1)
    tables = block_csr.one_in_each_row(jnp.where(segments < 0, count, segments), count + 1)
    tables = tables._replace(column_starts=tables.column_starts[:-1])
    ones = Operand(None, Layout((len(values), count), (1, 1), False, tables, _is_fresh=True), transposed=True)
    return in_native_dtypes(lambda x: reduce_rows(ones, x.dtype, dense=x), values)
