"""Launches the Triton kernel that copies between whole matrices and their parts."""

import math

import jax

from jbs.core.operand import Operand, slot_map
from jbs.launch.describe import Batches
from jbs.launch.dtypes import for_any_dtype
from jbs.launch.kernel import launch
from jbs.ops.rearrange import config as configs
from jbs.ops.rearrange.problem import Rearrangement
from jbs_kernels.rearrange.copy import rearrange_kernel
from jbs_kernels.rearrange.specs import AxisSpec


@for_any_dtype
def rearrange(source: Operand, out: Operand, *, problem: Rearrangement) -> jax.Array:
    batches, (config, one_block) = Batches(problem.joint, out.data_batch), configs.for_rearrange(source, out, problem)
    rows, columns = problem.partitions
    tiles = out.pattern.capacity * math.prod(out.block) // (config.block_m * config.block_n)
    return launch(
        rearrange_kernel,
        source.data,
        slot_map(source),
        out.coordinates,
        batches.overflow(source.layout, out.layout),
        out=out.data,
        programs=batches.matrices * -(-tiles // (config.tiles_per_program * config.swizzle)) * config.swizzle,
        config=config,
        SOURCE=batches.describe(source),
        OUT=batches.describe(out),
        ROW_AXIS=AxisSpec(rows, batches.map_to((rows.parts, 1)), one_block[0]),
        COLUMN_AXIS=AxisSpec(columns, batches.map_to((columns.parts,)), one_block[1]),
        MERGES=problem.merges,
        SCHEDULE=batches.schedule(source.data_batch),
    )
