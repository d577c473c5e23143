"""Launches the matrix products."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs import tables
from jbs.backends import device
from jbs.backends.gpu import product_tiling as tiling
from jbs.backends.gpu.describe import Batches, product_method, tile_source
from jbs.backends.gpu.launch import launch
from jbs.backends.operand import Operand
from jbs.checks import is_traced
from jbs.layout import grid_of
from jbs.tables import Table
from jbs_kernels.sample import sample_kernel
from jbs_kernels.specs import Tiles
from jbs_kernels.twin import twin_kernel
from jbs_kernels.walk import strip_kernel, walk_kernel


def matmul(a: Operand, b: Operand, out: Operand, precision: Precision) -> jax.Array:
    method = product_method(a.data.dtype, precision)
    # The kernels take the second operand transposed, so swapping the two transposes the result.
    if a.is_sparse:
        return _walk(a, b.T, out, method)
    return _walk(b.T, a, out.T, method) if b.is_sparse else _sample(a, b.T, out, method)


def linear(x: Operand, weight: Operand, out: Operand, bias: jax.Array, precision: Precision) -> jax.Array:
    return matmul(x, weight, out, precision) + bias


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
    overflow = batches.overflow(a.layout, b.layout, out.layout)
    run = functools.partial(
        launch, out=out.data, tiles=tiles, A=a_matrix, B=b_matrix, OUT=batches.describe(out, reach), PRECISION=method
    )
    if tiles.twins:
        slots, groups = tables.slot_grid(b.pattern.tables), groups_of(out.lines[0], *out.coordinates, 2, tiles)
        count = groups[0].shape[-1]
        args = a_source, a.lines, b_source, slots.mT if b.transposed else slots, out.coordinates, groups, overflow
        return run(twin_kernel, *args, programs=batches.matrices * count, GROUPS=count)
    run = functools.partial(run, programs=batches.matrices * per_matrix)
    if tiles.repeats > 1:
        starts = a.lines[0]
        return run(
            strip_kernel, a_source, a.lines, b_source, tables.argsort(starts[..., :-1] - starts[..., 1:]), overflow
        )
    b_lines, coordinates = b.lines if b.is_sparse else None, out.coordinates if out.is_sparse else None
    order = tables.argsort(out.coordinates[1] // tiles.band) if out.is_sparse and tiles.band > 1 else None
    return run(walk_kernel, a_source, a.lines, b_source, b_lines, coordinates, order, overflow, SUMMED=batches.summed)


def _sample(a: Operand, b: Operand, out: Operand, method: str) -> jax.Array:
    if tiling.gathers_better_transposed(a, b, out):
        a, b, out = b, a, out.T
    batches = Batches.of(a, b, out)
    tiles = tiling.for_sample(a, b, out, batches, method, device.target())
    starts, columns, *slots = out.lines
    rows = tables.take(out.coordinates[0], slots[0]) if slots else out.coordinates[0]
    members = tiles.columns // out.block[1]
    groups = groups_of(starts, rows, columns, members, tiles) if members > 1 else None
    count = out.pattern.capacity if groups is None else groups[0].shape[-1]
    per_group = math.prod(grid_of(out.block, (tiles.rows, tiles.columns)))

    a_source, a_matrix = tile_source(a, batches.describe(a, (out.block[0], tiles.depth)), tiles.rows, tiles, method)
    b_source, b_matrix = b.data, batches.describe(b, (out.block[1], tiles.depth))
    if groups is None:
        b_source, b_matrix = tile_source(b, b_matrix, tiles.columns, tiles, method)
    dtype = out.data.dtype
    shares = jax.ShapeDtypeStruct((tiles.splits, *out.data.shape), dtype if tiles.splits == 1 else jnp.float32)
    result = launch(
        sample_kernel,
        a_source,
        b_source,
        (rows, columns, *slots),
        groups,
        batches.overflow(out.layout),
        out=shares,
        programs=tiles.splits * batches.matrices * count * per_group,
        tiles=tiles,
        A=a_matrix,
        B=b_matrix,
        OUT=batches.describe(out),
        SUMMED=batches.summed,
        MATRICES=batches.matrices,
        GROUPS=count,
        PRECISION=method,
    )
    return result[0] if tiles.splits == 1 else result.sum(0).astype(dtype)


def groups_of(starts: Table, rows: Table, columns: Table, size: int, tiles: Tiles) -> tuple[Table, Table]:
    """The first and last places of the runs of up to `size` blocks in each block row, then -1.

    The unused slots count as one more row. Within a band of rows the runs are ordered by column, so
    that programs that run together read the same parts of both operands. Runs that take half the
    time come last, where they even out the end and do not pull the others out of step.
    """
    xp, height, capacity = tables.namespace(rows), starts.shape[-1] - 1, rows.shape[-1]
    places = tables.arange_like(rows, capacity)
    start = tables.take(starts, xp.where(rows < 0, height, rows))
    end = xp.where(rows < 0, capacity, tables.take(starts, rows + 1))
    most = min(capacity, (capacity + (height + 1) * (size - 1)) // size)
    firsts, _ = tables.select((places - start) % size == 0, most if is_traced(rows) else None)
    lengths = xp.minimum(size, end - places)
    if tiles.band > 1:
        keys = [columns, rows // tiles.band] + ([(lengths <= size // 2).astype(jnp.int32)] if tiles.halves else [])
        firsts = tables.take(firsts, xp.lexsort([tables.take(key, firsts) for key in keys], axis=-1))
    return firsts, tables.take(places + lengths - 1, firsts)
