"""Launches Hopper's persistent grouped GEMM kernels, and falls back to the portable kernels where they refuse."""

import dataclasses
from typing import Any

import jax
import jax_triton
from jax.lax import Precision

from jbs.base.checks import Pair
from jbs.core import device, inspection
from jbs.core.operand import Operand
from jbs.launch.persistent import allocate, launch_persistent
from jbs.launch.tma import descriptor, matrix_descriptor
from jbs.ops.ragged_dot import config as configs
from jbs.ops.ragged_dot import portable
from jbs_kernels.hopper.gemm import MAX_CLIPPED_ROWS
from jbs_kernels.hopper.wgmma import WGMMA_M
from jbs_kernels.ragged_dot.hopper_grouped_gemm import hopper_ragged_dot_dw_kernel, hopper_ragged_dot_kernel

_BOX = (WGMMA_M.value, WGMMA_M.value)


def ragged_dot(x: Operand, w: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    config = configs.for_hopper_product(x, w, out, device.target())
    if isinstance(config, str):
        inspection.refuse(f"ragged_dot of {x.shape} by matrices of {w.shape}", config)
        return portable.ragged_dot(x, w, bounds, out, precision)
    metadata, spec = portable.plan_product(x, w, bounds, out, config)
    # Each 64-row tile of `x` counts as a block row, because a pipeline stage may be for only one of the warpgroups.
    a, result = dataclasses.replace(spec.a, block_rows=WGMMA_M.value), dataclasses.replace(spec.out, clipped=True)
    spec = dataclasses.replace(spec, a=a, out=result)
    work_counter, buffer = allocate([x.data, w.data], 1 + spec.work_tiles, out.data)
    descriptors = (
        matrix_descriptor(x.data, _BOX),
        matrix_descriptor(w.data, w.oriented((config.block_k, config.block_n))),
    )
    outputs = work_counter, _clipped(buffer, _BOX)
    launch_persistent(
        hopper_ragged_dot_kernel, descriptors, metadata, outputs, work_tiles=spec.work_tiles, config=config, SPEC=spec
    )
    return jax.freeze(buffer)


def weight_gradient(x: Operand, y: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    config = configs.for_hopper_weight_gradient(x, y, out, device.target())
    if isinstance(config, str):
        inspection.refuse(f"the gradient of ragged_dot's matrices of {out.shape}", config)
        return portable.weight_gradient(x, y, bounds, out, precision)
    metadata, spec = portable.plan_weight_gradient(x, y, bounds, out, config)
    a, b = (dataclasses.replace(side, clipped=True) for side in (spec.a, spec.b))
    spec = dataclasses.replace(spec, a=a, b=b)
    work_counter, buffer = allocate([x.data, y.data], 1 + spec.work_tiles, out.data)
    descriptors = _clipped(x.data, _BOX), _clipped(y.data, (config.block_k, config.block_n))
    outputs = work_counter, matrix_descriptor(buffer, _BOX)
    launch_persistent(
        hopper_ragged_dot_dw_kernel,
        descriptors,
        metadata,
        outputs,
        work_tiles=spec.work_tiles,
        config=config,
        SPEC=spec,
    )
    return jax.freeze(buffer)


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
