"""Launches the kernel that reduces rows entry by entry, which products, row operations and ordered sums share."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.core.operand import Operand, joint_batch, sum_dtype
from jbs.launch.describe import Batches
from jbs.launch.kernel import Mixed
from jbs.ops.common import csr_config
from jbs.ops.common.csr_launch import in_entries, in_rows, launch_tree, row_tree, shared_axes
from jbs.sparse import block_csr, padding
from jbs.sparse.layout import Layout
from jbs_kernels.common.csr import csr_reduce_kernel
from jbs_kernels.common.specs import CsrReduction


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
    slots: jax.Array | None = None,
    skips_zeros: bool = False,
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
        slots: Where each block of `a`, which is then not transposed, lies in its data. By default they are in order.
        skips_zeros: Whether an entry of 0 adds nothing, even if its dense row holds NaN.
    """
    operands = [a, *(Operand(x) for x in (partner, dense) if x is not None)]
    batch, width = joint_batch(*operands), 1 if dense is None else dense.shape[-1]
    batches, values = Batches(batch, batch), tuple(x for x in (a.data, factor) if x is not None)
    tables = a.csr if slots is None else (*a.csr, slots)
    in_order = len(tables) == 2 or not values
    # Matrices that share a layout gather their values together, from a copy in which those lie side by side.
    shared = 0 if in_order else shared_axes(a.data_batch, a.layout_batch)
    config = csr_config.for_rows(a, dense, math.prod(a.data_batch[len(a.data_batch) - shared :]))
    slices = -(-width // config.block_n)
    if not in_order and slices > 1:  # Each slice of columns would gather the values again.
        values, in_order = (_gathered(a.data, tables[2]),), True
    shared = shared if config.packed > 1 else 0
    described = [in_entries(x, batches, shared) for x in values]
    (dense, dense_rows), (partner, partner_rows) = (
        (None, None) if x is None else in_rows(x, batches, interleaved) for x in (dense, partner)
    )
    out, out_rows = in_rows(jnp.empty((*batch, a.shape[0], width), dtype), batches, interleaved)
    dots, dots_rows = None, None
    if partner is not None:
        dots = jnp.zeros((slices, *batch, *a.data.shape[-3:]), sum_dtype(dtype))
        dots_rows = in_entries(dots, Batches(dots.shape[:-3], dots.shape[:-3]), 0)[1]
    tree, value_rows = row_tree(a, batches, config), described[0][1] if values else None
    spec = CsrReduction(
        tree, value_rows, in_order, dense_rows, partner_rows, dots_rows, out_rows, width, maximum, skips_zeros
    )
    arguments = tuple(x for x, _ in described), dense, shifts, partner, batches.overflow(a.layout)
    dots, rows = launch_tree(
        csr_reduce_kernel,
        (*arguments, tables, a.coordinates[0]),
        spec,
        (config, csr_config.for_pieces(config, operands[-1].data.dtype.itemsize)),
        Mixed(dots, jax.ShapeDtypeStruct(out.shape, dtype)),
        jax.ShapeDtypeStruct((width,), sum_dtype(dtype)),
        slices,
    )
    rows = jnp.moveaxis(rows, -2 - interleaved, -2)
    if dots is None:
        return rows
    return rows, scattered(dots.sum(0), a.csr[2]) if a.transposed else dots.sum(0)


def _gathered(blocks: jax.Array, slots: jax.Array) -> jax.Array:
    """`blocks[..., slots, :, :]`. The barrier keeps XLA from gathering each of the arrays that made the blocks."""
    index = padding.with_rank(slots, blocks.ndim - 2)[..., None, None]
    return jnp.take_along_axis(jax.lax.optimization_barrier(blocks), index, -3, mode="clip")


def scattered(blocks: jax.Array, slots: jax.Array) -> jax.Array:
    """Moves each block to its slot. Each pass writes only as much as the L2 cache holds: see `scatter_passes`."""

    @functools.partial(jnp.vectorize, signature="(c,m,n),(c)->(c,m,n)")
    def of_matrix(blocks: jax.Array, slots: jax.Array) -> jax.Array:
        passes = csr_config.scatter_passes(blocks)
        size = -(-len(slots) // passes)
        within = slots[None] - size * jnp.arange(passes, dtype=slots.dtype)[:, None]
        targets = jnp.empty_like(blocks).at[jnp.where((within >= 0) & (within < size), slots[None], -1)]
        updates = jnp.broadcast_to(blocks, (passes, *blocks.shape))
        return targets.set(updates, unique_indices=True, mode="drop", wrap_negative_indices=False)

    return of_matrix(blocks, padding.with_rank(slots, blocks.ndim - 2))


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
