"""Launches the portable Triton kernels for the grouped GEMM and its weight gradient."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.base import checks
from jbs.core import device
from jbs.core.operand import Operand
from jbs.launch.describe import Batches, input_precision
from jbs.launch.kernel import launch
from jbs.ops.common.gemm_config import tile_source
from jbs.ops.ragged_dot import config as configs
from jbs.ops.ragged_dot.config import RaggedDotConfig
from jbs.ops.ragged_dot.groups import first_tiles
from jbs.sparse.layout import grid_of
from jbs_kernels.common.specs import Gemm
from jbs_kernels.ragged_dot.grouped_gemm import ragged_dot_dw_kernel, ragged_dot_kernel


def ragged_dot(x: Operand, w: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    method = input_precision(x.data.dtype, precision)
    config = configs.for_product(x, w, out, method, device.target())
    metadata, spec = plan_product(x, w, bounds, out, config)
    source, b = tile_source(w.T, spec.b, config.block_n, config, method)
    options = {"SPEC": dataclasses.replace(spec, b=b), "PRECISION": method}
    return launch(
        ragged_dot_kernel, x.data, source, metadata, out=out.data, programs=spec.work_tiles, config=config, **options
    )


def weight_gradient(x: Operand, y: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    method = input_precision(x.data.dtype, precision)
    config = configs.for_weight_gradient(x, out, method, device.target())
    metadata, spec = plan_weight_gradient(x, y, bounds, out, config)
    options = {"SPEC": spec, "PRECISION": method}
    return launch(
        ragged_dot_dw_kernel, x.data, y.data, metadata, out=out.data, programs=spec.work_tiles, config=config, **options
    )


def plan_product(x: Operand, w: Operand, bounds: Operand, out: Operand, config: RaggedDotConfig) -> tuple[Any, Gemm]:
    """The metadata and the spec that the kernels' `product_tile` reads.

    The metadata is the group bounds, with an extra group for the remaining rows, and the tile rows before each bound.
    """
    batches, rows, groups = Batches.of(x, w, bounds, out), x.shape[0], w.data.shape[-3]
    padded_bounds = jnp.pad(bounds.data, [(0, 0)] * len(bounds.data_batch) + [(0, 1)], constant_values=rows)
    max_tiles_m = min(rows // config.block_m + groups + 1, rows)
    tiles_n = -(-out.shape[1] // (config.block_n * config.num_ctas))
    spec = Gemm(
        dataclasses.replace(batches.describe(x, (1, config.block_k)), table_map=batches.map_to(bounds.data_batch)),
        batches.describe(w.T, (config.block_n, config.block_k)),
        batches.describe(out, (1, config.block_n)),
        summed=1,
        work_tiles=checks.count("the number of tiles in the result", batches.matrices * max_tiles_m * tiles_n),
        groups=groups,
        max_tiles_m=max_tiles_m,
    )
    return (padded_bounds, first_tiles(padded_bounds, config.block_m)), spec


def plan_weight_gradient(
    x: Operand, y: Operand, bounds: Operand, out: Operand, config: RaggedDotConfig
) -> tuple[Any, Gemm]:
    """The metadata and the spec that the kernels' `dw_tile` reads.

    The metadata is the group bounds, and the groups sorted from the largest to the smallest.
    """
    batches, groups = Batches.of(x, y, bounds, out), out.data.shape[-3]
    summed = [axis for axis, size in enumerate(batches.result) if size == 1]
    sizes = jnp.diff(bounds.data).sum(summed, dtype=jnp.float32, keepdims=True)
    order = jnp.broadcast_to(jnp.argsort(-sizes, axis=-1).astype(jnp.int32), (*batches.result, groups))
    per_group = math.prod(grid_of(out.shape, (config.block_m, config.block_n * config.num_ctas)))
    spec = Gemm(
        dataclasses.replace(batches.describe(x.T, (config.block_m, 1)), table_map=batches.map_to(bounds.data_batch)),
        batches.describe(y.T, (config.block_n, 1)),
        batches.describe(out, (config.block_m, config.block_n)),
        summed=batches.summed,
        work_tiles=checks.count("the number of tiles in the result", batches.matrices * groups * per_group),
        groups=groups,
    )
    return (bounds.data, order), spec
