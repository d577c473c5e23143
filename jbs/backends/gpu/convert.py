"""Launches the conversions and the transposition."""

import math

import jax

from jbs import tables
from jbs.backends.gpu import tiling
from jbs.backends.gpu.describe import Batches
from jbs.backends.gpu.dtypes import for_any_dtype
from jbs.backends.gpu.launch import launch
from jbs.backends.operand import Operand
from jbs.layout import grid_of
from jbs_kernels.copy import to_blocks_kernel, to_dense_kernel


@for_any_dtype
def to_sparse(source: Operand, out: Operand) -> jax.Array:
    batches, tiles = Batches.of(source, out), tiling.for_blocks(source, out)
    runs = -(-out.pattern.capacity // tiles.depth)
    return launch(
        to_blocks_kernel,
        source.data,
        source.lines[2] if source.is_sparse else None,
        out.coordinates,
        batches.overflow(out.layout),
        out=out.data,
        programs=batches.matrices * runs * math.prod(grid_of(out.block, (tiles.rows, tiles.columns))),
        tiles=tiles,
        SOURCE=batches.describe(source, out.block),
        OUT=batches.describe(out),
    )


def transpose(x: Operand, out: Operand) -> jax.Array:
    return to_sparse(x.T, out)


@for_any_dtype
def to_dense(x: Operand, fill: Operand, out: Operand) -> jax.Array:
    batches, tiles = Batches.of(x, fill, out), tiling.for_dense(x)
    tile = (tiles.rows, tiles.columns)
    return launch(
        to_dense_kernel,
        x.data,
        tables.slot_grid(x.pattern.tables),
        fill.data,
        batches.overflow(x.layout),
        out=out.data,
        programs=batches.matrices * math.prod(grid_of(out.shape, tile)),
        tiles=tiles,
        X=batches.describe(x),
        FILL=batches.describe(fill, (1, 1)),
        OUT=batches.describe(out, tile),
        SUMMED=batches.summed,
    )
