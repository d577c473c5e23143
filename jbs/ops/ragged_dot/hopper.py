"""Launches Hopper's kernels for products of groups of rows, or hands the work to the portable ones."""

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

_SQUARE = (WGMMA_M.value, WGMMA_M.value)


def ragged_dot(x: Operand, w: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    config = configs.for_hopper_product(x, w, out, device.target())
    if isinstance(config, str):
        inspection.refuse(f"ragged_dot of {x.shape} by matrices of {w.shape}", config)
        return portable.ragged_dot(x, w, bounds, out, precision)
    tables, spec = portable.plan_product(x, w, bounds, out, config)
    # Each strip of `x` counts as a block row of its own, since a step may be for one alone.
    a, result = dataclasses.replace(spec.a, block_rows=WGMMA_M.value), dataclasses.replace(spec.out, clipped=True)
    spec = dataclasses.replace(spec, a=a, out=result)
    tickets, buffer = allocate([x.data, w.data], 1 + spec.work_tiles, out.data)
    sources = (
        matrix_descriptor(x.data, _SQUARE),
        matrix_descriptor(w.data, w.oriented((config.block_k, config.block_n))),
    )
    written = tickets, _clipped(buffer, _SQUARE)
    launch_persistent(
        hopper_ragged_dot_kernel, sources, tables, written, work_tiles=spec.work_tiles, config=config, SPEC=spec
    )
    return jax.freeze(buffer)


def weight_gradient(x: Operand, y: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    config = configs.for_hopper_weight_gradient(x, y, out, device.target())
    if isinstance(config, str):
        inspection.refuse(f"the gradient of ragged_dot's matrices of {out.shape}", config)
        return portable.weight_gradient(x, y, bounds, out, precision)
    tables, spec = portable.plan_sums(x, y, bounds, out, config)
    a, b = (dataclasses.replace(side, clipped=True) for side in (spec.a, spec.b))
    spec = dataclasses.replace(spec, a=a, b=b)
    tickets, buffer = allocate([x.data, y.data], 1 + spec.work_tiles, out.data)
    sources = _clipped(x.data, _SQUARE), _clipped(y.data, (config.block_k, config.block_n))
    written = tickets, matrix_descriptor(buffer, _SQUARE)
    launch_persistent(
        hopper_ragged_dot_dw_kernel, sources, tables, written, work_tiles=spec.work_tiles, config=config, SPEC=spec
    )
    return jax.freeze(buffer)


def _clipped(x: Any, tile: Pair) -> jax_triton.TensorDescriptor:
    """Describes all the rows of `x`, so that each move can choose the row at which TMA stops.

    Row `r` before row `end` lies at `(REACH, end, REACH - end + r)`, which is out of bounds from `end` on. The first
    coordinate takes away `REACH` rows again, since addresses wrap around at 2^64.
    """
    width, reach = x.shape[-1], MAX_CLIPPED_ROWS.value
    return descriptor(x, (reach + 1, reach + 1, reach, width), (2**64 // reach - width, width, width, 1), tile)
