"""Launches the move between whole matrices and their parts."""

import math

import jax

from jbs.core.operand import Operand, slot_map
from jbs.launch.describe import Batches
from jbs.launch.dtypes import for_any_dtype
from jbs.launch.kernel import launch
from jbs.ops.rearrange import config as configs
from jbs.ops.rearrange.problem import Rearrangement
from jbs_kernels.rearrange.copy import rearrange_kernel
from jbs_kernels.rearrange.specs import Way


@for_any_dtype
def rearrange(source: Operand, out: Operand, *, route: Rearrangement) -> jax.Array:
    batches, (config, one_block) = Batches(route.joint, out.data_batch), configs.for_rearrange(source, out, route)
    rows, columns = route.cuts
    count = out.pattern.capacity * math.prod(out.block) // (config.block_m * config.block_n)
    return launch(
        rearrange_kernel,
        source.data,
        slot_map(source),
        out.coordinates,
        batches.overflow(source.layout, out.layout),
        out=out.data,
        programs=batches.matrices * -(-count // (config.tiles_per_program * config.swizzle)) * config.swizzle,
        config=config,
        SOURCE=batches.describe(source),
        OUT=batches.describe(out),
        DOWN=Way(rows, batches.map_to((rows.parts, 1)), one_block[0]),
        ACROSS=Way(columns, batches.map_to((columns.parts,)), one_block[1]),
        MERGES=route.merges,
        SCHEDULE=batches.schedule(source.data_batch),
    )
