"""Launches the sum or difference of two terms at the stored entries."""

import math

import jax

from jbs.backends.gpu import tiling
from jbs.backends.gpu.describe import Batches
from jbs.backends.gpu.launch import launch
from jbs.backends.operand import Operand
from jbs_kernels.combine import combine_kernel


def combine(a: Operand, b: Operand, out: Operand, subtracts: bool) -> jax.Array:
    batches, tiles = Batches.of(a, b, out), tiling.for_combination(out)
    per_run = math.prod(out.block) // (tiles.rows * tiles.columns)
    return launch(
        combine_kernel,
        a.data,
        b.data,
        out.coordinates,
        batches.overflow(out.layout),
        out=out.data,
        programs=batches.matrices * -(-out.pattern.capacity // tiles.depth) * per_run,
        tiles=tiles,
        A=batches.describe(a, out.block),
        B=batches.describe(b, out.block),
        OUT=batches.describe(out),
        SUBTRACTS=subtracts,
        SCHEDULE=batches.schedule(b.data_batch),
    )
