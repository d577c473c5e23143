"""Launches the portable Triton kernels for the grouped GEMM and its weight gradient."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.core import device
from jbs.core.operand import dense_result
from jbs.launch.describe import Batches, input_precision
from jbs.launch.kernel import launch
from jbs.ops.common.gemm_config import tile_source
from jbs.ops.ragged_dot import config as configs
from jbs.ops.ragged_dot.config import RaggedDotConfig
from jbs.ops.ragged_dot.groups import first_tiles
from jbs.ops.ragged_dot.problem import Arrays, Product, WeightGradient
from jbs.sparse.layout import grid_of
from jbs_kernels.common.specs import Gemm
from jbs_kernels.ragged_dot.grouped_gemm import ragged_dot_dw_kernel, ragged_dot_kernel


def product(problem: Product) -> tuple[Arrays, jax.Array | None]:
    method = input_precision(problem.x.data.dtype, problem.precision)
    config = configs.for_product(problem, method, device.target())
    metadata, inputs, spec, (stored, reductions) = plan_product(problem, config, config.block_n // problem.sides)
    sources = [tile_source(w.T, spec.b, config.block_n // spec.sides, config, method) for w in problem.ws]
    # `launch` passes outputs as one tuple only if they exist already.
    in_place = bool(problem.into) or problem.counts != (1, 0)
    buffers = *problem.into, *(jnp.empty(x.shape, x.dtype) for x in (*stored, *reductions)[len(problem.into) :])
    results = launch(
        ragged_dot_kernel,
        tuple(x.data for x in problem.xs),
        tuple(source for source, _ in sources),
        metadata,
        inputs,
        out=(buffers[: len(stored)], buffers[len(stored) :]) if in_place else stored[0],
        programs=spec.work_tiles,
        config=config,
        SPEC=dataclasses.replace(spec, b=sources[0][1], in_place=in_place),
        PRECISION=method,
    )
    return finished(results if in_place else ((results,), ()), spec)


def finished(results: tuple[Arrays, Arrays], spec: Gemm) -> tuple[Arrays, jax.Array | None]:
    stored, reductions = results
    return [x.sum(0) for x in stored] if spec.splits > 1 else stored, reductions[0] if reductions else None


def weight_gradient(problem: WeightGradient) -> jax.Array:
    method = input_precision(problem.x.data.dtype, problem.precision)
    config = configs.for_weight_gradient(problem, method, device.target())
    metadata, inputs, spec = plan_weight_gradient(problem, config)
    arguments = problem.x.data, problem.y.data, metadata, inputs
    out, options = problem.into[0] if problem.into else problem.out.data, {"SPEC": spec, "PRECISION": method}
    return launch(ragged_dot_dw_kernel, *arguments, out=out, programs=spec.work_tiles, config=config, **options)


def plan_product(problem: Product, config: RaggedDotConfig, reduced: int) -> tuple[Any, Any, Gemm, Any]:
    """The metadata that the kernels' `product_tile` reads, the epilogue's inputs, the spec and the results' shapes.

    The metadata is the group bounds, with an extra group at each end for the other rows, and the tile rows before each
    bound. An epilogue reduces `reduced` columns at a time.
    """
    x, out, bounds, groups = problem.x, problem.out, problem.bounds, problem.groups
    (rows, columns), (stored, reductions) = out.shape, problem.counts
    if config.num_splits > 1:
        out = dense_result((config.num_splits,), out.shape, problem.dtype)
    batches, first, last = Batches(out.data_batch, out.data_batch), bounds.data[..., :1], bounds.data[..., -1:]
    if problem.fills:
        first, last = jnp.zeros_like(first), jnp.full_like(last, rows)
    padded_bounds = jnp.concatenate([first, bounds.data, last], axis=-1)
    max_tiles_m = min(rows // config.cluster_m + groups + 2 * problem.fills, rows)
    tiles_n = -(-columns * problem.sides // config.cluster_n)
    spec = Gemm(
        dataclasses.replace(batches.describe(x, (1, config.block_k)), table_map=batches.map_to(bounds.data_batch)),
        batches.describe(problem.w.T, (config.block_n // problem.sides, config.block_k)),
        batches.describe(out, (1, config.block_n // problem.sides)),
        summed=1,
        work_tiles=checks.count("the number of tiles in the result", batches.matrices * max_tiles_m * tiles_n),
        groups=groups,
        max_tiles_m=max_tiles_m,
        gathers=problem.rows is not None,
        terms=len(problem.xs),
        sides=problem.sides,
        splits=config.num_splits,
        bias_map=batches.map_to(problem.biases[0].shape[:-2]) if problem.biases else (),
        epilogue=None if problem.epilogue is None else problem.epilogue.for_kernels(x.data.dtype),
    )
    metadata = padded_bounds, first_tiles(padded_bounds, config.cluster_m), *_rows(problem)
    inputs = tuple(problem.biases), tuple(problem.whole_row_values), _adds(problem)
    parts = jax.ShapeDtypeStruct((reductions, -(-columns // reduced), rows), jnp.float32)
    return metadata, inputs, spec, ((out.data,) * stored, (parts,) if reductions else ())


def plan_weight_gradient(problem: WeightGradient, config: RaggedDotConfig) -> tuple[Any, Any, Gemm]:
    """The metadata that the kernels' `dw_tile` reads, the epilogue's inputs and the spec.

    The metadata is the group bounds, and the groups sorted from the largest to the smallest.
    """
    x, y, bounds, out = problem.x, problem.y, problem.bounds, problem.out
    batches, groups = Batches.of(x, y, bounds, out), out.data.shape[-3]
    summed = [axis for axis, size in enumerate(batches.result) if size == 1]
    sizes = jnp.diff(bounds.data).sum(summed, dtype=jnp.float32, keepdims=True)
    order = jnp.broadcast_to(jnp.argsort(-sizes, axis=-1).astype(jnp.int32), (*batches.result, groups))
    per_group = math.prod(grid_of(out.shape, (config.cluster_m, config.cluster_n)))
    spec = Gemm(
        dataclasses.replace(batches.describe(x.T, (config.block_m, 1)), table_map=batches.map_to(bounds.data_batch)),
        batches.describe(y.T, (config.block_n, 1)),
        batches.describe(out, (config.block_m, config.block_n)),
        summed=batches.summed,
        work_tiles=checks.count("the number of tiles in the result", batches.matrices * groups * per_group),
        groups=groups,
        gathers=problem.rows is not None,
    )
    return (bounds.data, order, *_rows(problem)), ((), (), _adds(problem)), spec


def _rows(problem: Product | WeightGradient) -> Arrays:
    return () if problem.rows is None else (problem.rows,)


def _adds(problem: Product | WeightGradient) -> Arrays:
    return () if problem.adds is None else (problem.adds.astype(jnp.int32).reshape(1),)
