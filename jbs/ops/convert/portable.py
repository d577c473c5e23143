"""Launches the Triton copy kernels that convert and transpose."""

import math

import jax

from jbs.core.operand import Operand
from jbs.launch.describe import Batches
from jbs.launch.dtypes import for_any_dtype
from jbs.launch.kernel import launch
from jbs.ops.convert import config as configs
from jbs.sparse import block_csr
from jbs.sparse.layout import grid_of
from jbs_kernels.convert.copy import to_blocks_kernel, to_dense_kernel


@for_any_dtype
def to_sparse(source: Operand, out: Operand) -> jax.Array:
    batches, config = Batches.of(source, out), configs.for_to_sparse(source, out)
    slot_groups = -(-out.pattern.capacity // config.block_slots)
    return launch(
        to_blocks_kernel,
        source.data,
        source.csr[2] if source.is_sparse else None,
        out.coordinates,
        batches.overflow(out.layout),
        out=out.data,
        programs=batches.matrices * slot_groups * math.prod(grid_of(out.block, (config.block_m, config.block_n))),
        config=config,
        SOURCE=batches.describe(source, out.block),
        OUT=batches.describe(out),
    )


def transpose(x: Operand, out: Operand) -> jax.Array:
    return to_sparse(x.T, out)


@for_any_dtype
def to_dense(x: Operand, fill: Operand, out: Operand) -> jax.Array:
    batches, config = Batches.of(x, fill, out), configs.for_to_dense(x)
    tile = (config.block_m, config.block_n)
    return launch(
        to_dense_kernel,
        x.data,
        block_csr.slot_grid(x.pattern.tables),
        fill.data,
        batches.overflow(x.layout),
        out=out.data,
        programs=batches.matrices * math.prod(grid_of(out.shape, tile)),
        config=config,
        X=batches.describe(x),
        FILL=batches.describe(fill, (1, 1)),
        OUT=batches.describe(out, tile),
        SUMMED=batches.summed,
    )
