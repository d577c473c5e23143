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
from jbs.base.checks import Shape
from jbs.core.operand import Operand, joint_batch, sum_dtype
from jbs.launch.describe import Batches
from jbs.launch.kernel import Mixed, launch
from jbs.ops.common import csr_config
from jbs.ops.common.csr_config import CsrConfig
from jbs.sparse import block_csr, padding
from jbs.sparse.layout import Layout
from jbs_kernels.common.csr import csr_reduce_kernel
from jbs_kernels.common.specs import CsrReduction, Rows, RowTree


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
    spec = CsrReduction(tree, value_rows, in_order, dense_rows, partner_rows, dots_rows, out_rows, width, maximum)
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


def shared_axes(batch: Shape, layout_batch: Shape) -> int:
    """The number of last batch axes along which the matrices share their layout."""
    return next((n for n, size in enumerate(reversed(layout_batch)) if size != 1), len(batch))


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


def row_tree(a: Operand, batches: Batches, config: CsrConfig) -> RowTree:
    sizes = csr_config.piece_sizes(a, config)
    spans = tuple(itertools.accumulate(sizes, operator.mul, initial=1))
    heights = (a.shape[0], *(-(-a.pattern.capacity // span) * a.block[0] for span in spans[1:]))
    checks.count("the number of pieces in the matrix's rows", max(heights))
    return RowTree(batches.describe(dataclasses.replace(a, data=None)), batches.matrices, sizes, spans, heights)


def launch_tree(
    kernel: Any,
    arguments: tuple[Any, ...],
    spec: Any,
    configs: tuple[CsrConfig, CsrConfig],
    out: Mixed,
    partial_row: Any,
    slices: int = 1,
) -> Mixed:
    """Launches a kernel for each level of pieces in `spec.tree`, and then for the rows.

    Args:
        kernel: Takes `arguments`, the partial results of each earlier level, and the two parts of `out`.
        arguments: Arrays.
        spec: Its `SPEC`.
        configs: For the rows, and for the pieces.
        out: What it stores at each entry, as initial values, a shape or None; and the shapes of the rows' results.
        partial_row: For each of those results, the shape of a partial result's row.
        slices: How many programs share a tile's rows.
    """
    tree, at_entries = spec.tree, out.in_place
    results: list[Any] = []
    for level in (*range(1, len(tree.heights)), 0):
        config, rows = configs[level > 0], (tree.matrices, tree.heights[level])
        fresh = jax.tree.map(lambda x, rows=rows: x.update(shape=rows + x.shape), partial_row) if level else out.fresh
        programs = -(-rows[0] // config.packed) * -(-rows[1] // config.block_m) * slices
        run = functools.partial(
            launch, kernel, *arguments, tuple(results), programs=programs, config=config, SPEC=spec, LEVEL=level
        )
        if at_entries is None or level > 1:
            result = run(None, out=fresh)
        elif isinstance(at_entries, jax.ShapeDtypeStruct):
            outputs = run(out=(at_entries, *fresh))
            at_entries, result = outputs[0], tuple(outputs[1:])
        else:
            at_entries, result = run(out=Mixed(at_entries, fresh))
        results.append(result)
    return Mixed(at_entries, results[-1])


def in_entries(blocks: jax.Array, batches: Batches, interleaved: int) -> tuple[jax.Array, Rows]:
    """`in_rows` for blocks, as matrices of one column."""
    return in_rows(jax.lax.collapse(blocks, -3)[..., None], batches, interleaved)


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
