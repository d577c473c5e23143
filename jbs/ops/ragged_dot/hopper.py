"""Launches Hopper's persistent grouped GEMM kernels, and falls back to the portable kernels where they refuse."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax_triton

from jbs.base.checks import Pair
from jbs.core import device, inspection
from jbs.core.operand import Operand
from jbs.launch.config import CACHE_LINE
from jbs.launch.persistent import allocate, launch_persistent
from jbs.launch.tma import descriptor, matrix_descriptor
from jbs.ops.ragged_dot import config as configs
from jbs.ops.ragged_dot import portable
from jbs.ops.ragged_dot.config import RaggedDotConfig
from jbs.ops.ragged_dot.problem import Arrays, Product, WeightGradient
from jbs_kernels.hopper.gemm import MAX_CLIPPED_ROWS
from jbs_kernels.hopper.stores import EPILOGUE_COLUMNS
from jbs_kernels.hopper.wgmma import WGMMA_M
from jbs_kernels.ragged_dot.hopper_grouped_gemm import hopper_ragged_dot_dw_kernel, hopper_ragged_dot_kernel

_BOX = (WGMMA_M.value, WGMMA_M.value)


def product(problem: Product) -> tuple[Arrays, jax.Array | None]:
    config = configs.for_hopper_product(problem, device.target())
    if isinstance(config, str):
        inspection.refuse(f"ragged_dot of {problem.x.shape} by matrices of {problem.w.shape}", config)
        return portable.product(problem)
    metadata, inputs, spec, (stored, reductions) = portable.plan_product(problem, config, EPILOGUE_COLUMNS.value)
    # Each 64-row tile of `x` counts as a block row, because a pipeline stage may be for only one of the warpgroups.
    a, result = dataclasses.replace(spec.a, block_rows=WGMMA_M.value), dataclasses.replace(spec.out, clipped=True)
    spec = dataclasses.replace(spec, a=a, out=result)
    anchors = [problem.x.data, problem.w.data, *problem.row_values[:1]]
    work_counter, buffers = _buffers(anchors, spec.work_tiles, [*stored, *reductions], problem.into)
    stored, reductions = buffers[: len(stored)], buffers[len(stored) :]
    xs = [x.data if spec.gathers else matrix_descriptor(x.data, _BOX) for x in problem.xs]
    ws = [matrix_descriptor(w.data, w.oriented(_box_of_b(config, spec.sides))) for w in problem.ws]
    operands = ((*xs, *ws),) if len(xs) == 1 else tuple(zip(xs, ws, strict=True))
    results = work_counter, tuple(_clipped(x, _box_of_result(problem.out)) for x in stored), tuple(reductions)
    options: dict[str, Any] = {"work_tiles": spec.work_tiles, "config": config, "SPEC": spec}
    launch_persistent(hopper_ragged_dot_kernel, operands, metadata, inputs, results, **options)
    return portable.finished(jax.tree.map(jax.freeze, (stored, reductions)), spec)


def weight_gradient(problem: WeightGradient) -> jax.Array:
    config, x, y, out = configs.for_hopper_weight_gradient(problem, device.target()), problem.x, problem.y, problem.out
    if isinstance(config, str):
        inspection.refuse(f"the gradient of ragged_dot's matrices of {out.data.shape[-2:]}", config)
        return portable.weight_gradient(problem)
    metadata, inputs, spec = portable.plan_weight_gradient(problem, config)
    a, b = (dataclasses.replace(side, clipped=True) for side in (spec.a, spec.b))
    spec = dataclasses.replace(spec, a=a, b=b)
    work_counter, (buffer,) = _buffers([x.data, y.data], spec.work_tiles, [out.data], problem.into)
    operands = x.data if spec.gathers else _clipped(x.data, _BOX), _clipped(y.data, _box_of_b(config, 1))
    results = work_counter, (matrix_descriptor(buffer, _box_of_result(out)),), ()
    options: dict[str, Any] = {"work_tiles": spec.work_tiles, "config": config, "SPEC": spec}
    launch_persistent(hopper_ragged_dot_dw_kernel, (operands,), metadata, inputs, results, **options)
    return jax.freeze(buffer)


def _buffers(anchors: Arrays, work_tiles: int, shapes: Sequence[Any], into: Arrays) -> tuple[Any, list[Any]]:
    """Refs to the work counter and to the results, of which the first are `into`."""
    given = [jax.new_ref(x) for x in into]
    work_counter, *others = allocate(anchors, 1 + work_tiles, *shapes[len(given) :])
    return work_counter, given + others


def _box_of_b(config: RaggedDotConfig, sides: int) -> Pair:
    return _BOX if config.shares_b or sides > 1 else (config.block_k, config.block_n)


def _box_of_result(out: Operand) -> Pair:
    return WGMMA_M.value, CACHE_LINE // out.data.dtype.itemsize


def _clipped(x: Any, tile: Pair) -> jax_triton.TensorDescriptor:
    """A TMA descriptor over all the rows of `x`, with which each copy can choose the row at which it stops.

    With `R = MAX_CLIPPED_ROWS`, a copy that must stop at row `end` addresses row `r` as `(R, end, R - end + r)`. The
    third axis has size `R`, so that coordinate is out of bounds from `r = end` on. The second and third coordinates
    together advance `R + r` rows. The first takes the `R` rows away again, because addresses wrap around at 2^64.
    """
    width, max_rows = x.shape[-1], MAX_CLIPPED_ROWS.value
    return descriptor(
        x, (max_rows + 1, max_rows + 1, max_rows, width), (2**64 // max_rows - width, width, width, 1), tile
    )
