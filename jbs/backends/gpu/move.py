"""Launches the move between whole matrices and their parts."""

import math

import jax

from jbs.backends.directory import Route, directory
from jbs.backends.gpu import tiling
from jbs.backends.gpu.describe import Batches
from jbs.backends.gpu.dtypes import for_any_dtype
from jbs.backends.gpu.launch import launch
from jbs.backends.operand import Operand
from jbs_kernels.move import move_kernel
from jbs_kernels.specs import Way


@for_any_dtype
def move(source: Operand, out: Operand, *, route: Route) -> jax.Array:
    batches, (tiles, one_block) = Batches(route.joint, out.data_batch), tiling.for_move(source, out, route)
    rows, columns = route.cuts
    count = out.pattern.capacity * math.prod(out.block) // (tiles.rows * tiles.columns)
    return launch(
        move_kernel,
        source.data,
        directory(source),
        out.coordinates,
        batches.overflow(source.layout, out.layout),
        out=out.data,
        programs=batches.matrices * -(-count // (tiles.depth * tiles.band)) * tiles.band,
        tiles=tiles,
        SOURCE=batches.describe(source),
        OUT=batches.describe(out),
        DOWN=Way(rows, batches.map_to((rows.parts, 1)), one_block[0]),
        ACROSS=Way(columns, batches.map_to((columns.parts,)), one_block[1]),
        MERGES=route.merges,
        SCHEDULE=batches.schedule(source.data_batch),
    )
