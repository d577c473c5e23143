"""Launches the matrix products."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs import tables
from jbs.backends import device
from jbs.backends.gpu import tiling
from jbs.backends.gpu.describe import Batches, tile_source
from jbs.backends.gpu.launch import launch
from jbs.backends.operand import Operand
from jbs.checks import MAX_EXTENT
from jbs.layout import Layout, grid_of
from jbs.tables import Table
from jbs_kernels.sample import sample_kernel
from jbs_kernels.walk import strip_kernel, walk_kernel


def matmul(a: Operand, b: Operand, out: Operand, precision: Precision) -> jax.Array:
    method = "tf32" if a.data.dtype == jnp.float32 and precision != Precision.HIGHEST else "ieee"
    # The kernels take the second operand transposed, so swapping the two transposes the result.
    if a.is_sparse:
        return _walk(a, b.T, out, method)
    return _walk(b.T, a, out.T, method) if b.is_sparse else _sample(a, b.T, out, method)


def _walk(a: Operand, b: Operand, out: Operand, method: str) -> jax.Array:
    batches = Batches.of(a, b, out)
    tiles = tiling.for_walk(a, b, out, batches, method, device.target())
    span = (tiles.rows, tiles.columns * tiles.repeats)
    if out.is_sparse:
        reach, per_matrix = out.block, out.pattern.capacity * math.prod(grid_of(out.block, span))
    else:
        reach, per_matrix = span, math.prod(grid_of(out.shape, span))
    a_source, a_matrix = tile_source(a, batches.describe(a), tiles.rows, tiles, method)
    b_matrix = batches.describe(b, None if b.is_sparse else (reach[1], a.block[1]))
    b_source, b_matrix = tile_source(b, b_matrix, tiles.columns, tiles, method)
    overflow = batches.overflow(out.data.dtype, a.layout, b.layout, out.layout)
    run = functools.partial(
        launch,
        out=out.data,
        programs=batches.matrices * per_matrix,
        tiles=tiles,
        A=a_matrix,
        B=b_matrix,
        OUT=batches.describe(out, reach),
        PRECISION=method,
    )
    if tiles.repeats > 1:
        starts = a.lines[0]
        order = tables.namespace(starts).argsort(starts[..., :-1] - starts[..., 1:], axis=-1, stable=True)
        return run(strip_kernel, a_source, a.lines, b_source, order.astype(jnp.int32), overflow)
    b_lines, coordinates = b.lines if b.is_sparse else None, out.coordinates if out.is_sparse else None
    return run(walk_kernel, a_source, a.lines, b_source, b_lines, coordinates, overflow, SUMMED=batches.summed)


def _sample(a: Operand, b: Operand, out: Operand, method: str) -> jax.Array:
    batches, layout = Batches.of(a, b, out), out.pattern
    tiles = tiling.for_sample(a, b, out, batches, method, device.target())
    members = max(tiles.columns // layout.block[1], 1)
    groups = _groups(layout, members, tiles.band) if members > 1 else None
    count = layout.capacity if groups is None else groups[0].shape[-1]
    a_matrix = batches.describe(a, (layout.block[0], tiles.depth))
    a_source, a_matrix = tile_source(a, a_matrix, tiles.rows, tiles, method)
    b_matrix = batches.describe(b, (layout.block[1], tiles.depth))
    b_source, b_matrix = (b.data, b_matrix) if members > 1 else tile_source(b, b_matrix, tiles.columns, tiles, method)
    partials = jax.ShapeDtypeStruct(
        (tiles.splits, *out.data.shape), out.data.dtype if tiles.splits == 1 else jnp.float32
    )
    result = launch(
        sample_kernel,
        a_source,
        b_source,
        out.coordinates,
        groups,
        batches.overflow(out.data.dtype, layout),
        out=partials,
        programs=tiles.splits
        * batches.matrices
        * count
        * math.prod(grid_of(layout.block, (tiles.rows, tiles.columns))),
        tiles=tiles,
        A=a_matrix,
        B=b_matrix,
        OUT=dataclasses.replace(batches.describe(out), wide=partials.size > MAX_EXTENT),
        SUMMED=batches.summed,
        MATRICES=batches.matrices,
        GROUPS=count,
        PRECISION=method,
    )
    return result[0] if tiles.splits == 1 else result.sum(0).astype(out.data.dtype)


def _groups(layout: Layout, size: int, band: int) -> tuple[Table, Table]:
    """The first and last slots of the runs of up to `size` blocks in each block row, then -1.

    The unused slots count as one more row. Within a band of rows the runs are ordered by column, so
    that programs that run together read the same parts of both operands.
    """
    rows, columns = layout.coordinates
    xp, starts, height = tables.namespace(layout), layout.tables.row_starts, layout.grid[0]
    slots = tables.arange_like(rows, layout.capacity)
    start = tables.take(starts, xp.where(rows < 0, height, rows))
    end = xp.where(rows < 0, layout.capacity, tables.take(starts, rows + 1))
    most = min(layout.capacity, (layout.capacity + (height + 1) * (size - 1)) // size)
    firsts, _ = tables.select((slots - start) % size == 0, None if layout.is_static else most)
    if band > 1:
        order = xp.lexsort((tables.take(columns, firsts), tables.take(rows, firsts) // band), axis=-1)
        firsts = tables.take(firsts, order)
    return firsts, tables.take(xp.minimum(slots + size, end) - 1, firsts)
