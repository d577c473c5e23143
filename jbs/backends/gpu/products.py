"""Launches the matrix products."""

import dataclasses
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
from jbs_kernels.matmul import sample_kernel, walk_kernel


def matmul(a: Operand, b: Operand, out: Operand, precision: Precision) -> jax.Array:
    method = "tf32" if a.data.dtype == jnp.float32 and precision != Precision.HIGHEST else "ieee"
    # The kernels take the second operand transposed, so swapping the two transposes the result.
    if a.is_sparse:
        return _walk(a, b.T, out, method)
    return _walk(b.T, a, out.T, method) if b.is_sparse else _sample(a, b.T, out, method)


def _walk(a: Operand, b: Operand, out: Operand, method: str) -> jax.Array:
    batches = Batches.of(a, b, out)
    tiles = tiling.for_walk(a, b, out, method, device.target())
    reach = out.block if out.is_sparse else (tiles.rows, tiles.columns)
    tf32 = method == "tf32"
    a_source, a_matrix = tile_source(a, batches.describe(a), (tiles.rows, tiles.depth), tiles.tma, tf32)
    b_matrix = batches.describe(b, None if b.is_sparse else (reach[1], a.block[1]))
    b_source, b_matrix = tile_source(b, b_matrix, (tiles.columns, tiles.depth), tiles.tma, tf32)
    if out.is_sparse:
        per_matrix = out.pattern.capacity * math.prod(grid_of(out.block, (tiles.rows, tiles.columns)))
    else:
        per_matrix = math.prod(grid_of(out.shape, reach))
    return launch(
        walk_kernel,
        a_source,
        a.lines,
        b_source,
        b.lines if b.is_sparse else None,
        out.coordinates if out.is_sparse else None,
        batches.overflow(out.data.dtype, a.layout, b.layout, out.layout),
        out=out.data,
        programs=batches.matrices * per_matrix,
        tiles=tiles,
        A=a_matrix,
        B=b_matrix,
        OUT=batches.describe(out, reach),
        SUMMED=batches.summed,
        PRECISION=method,
    )


def _sample(a: Operand, b: Operand, out: Operand, method: str) -> jax.Array:
    batches, layout = Batches.of(a, b, out), out.pattern
    tiles = tiling.for_sample(a, b, out, batches, method, device.target())
    members = max(tiles.columns // layout.block[1], 1)
    groups = _groups(layout, members * tiles.parts, tiles.band) if members * tiles.parts > 1 else None
    count = layout.capacity if groups is None else groups.shape[-1]
    tf32 = method == "tf32"
    a_matrix = batches.describe(a, (layout.block[0], tiles.depth))
    a_source, a_matrix = tile_source(a, a_matrix, (tiles.rows, tiles.depth), tiles.tma, tf32)
    b_matrix = batches.describe(b, (layout.block[1], tiles.depth))
    b_source, b_matrix = tile_source(b, b_matrix, (tiles.columns, tiles.depth), tiles.tma and members == 1, tf32)
    partials = jax.ShapeDtypeStruct((tiles.splits, *out.data.shape), out.data.dtype if tiles.splits == 1 else jnp.float32)
    result = launch(
        sample_kernel,
        a_source,
        b_source,
        out.coordinates,
        groups,
        batches.overflow(out.data.dtype, layout),
        out=partials,
        programs=tiles.splits * batches.matrices * count * math.prod(grid_of(layout.block, (tiles.rows, tiles.columns))),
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


def _groups(layout: Layout, size: int, band: int) -> Table:
    """The first slot of each run of `size` blocks in a block row, then -1. Unused slots count as one more row."""
    rows, columns = layout.coordinates
    xp, height = tables.namespace(layout), layout.grid[0]
    row_start = tables.take(layout.tables.row_starts, xp.where(rows < 0, height, rows))
    is_first = (tables.arange_like(rows, layout.capacity) - row_start) % size == 0
    most = min(layout.capacity, (layout.capacity + (height + 1) * (size - 1)) // size)
    firsts, _ = tables.select(is_first, None if layout.is_static else most)
    if band > 1:
        order = xp.lexsort((tables.take(columns, firsts), tables.take(rows, firsts) // band), axis=-1)
        firsts = tables.take(firsts, order)
    return firsts
