"""Launches Hopper's kernels for products of groups of rows, or hands the work to the portable ones."""

import dataclasses
from typing import Any

import jax
import jax_triton
from jax.lax import Precision

from jbs.backends import device
from jbs.backends.gpu import ragged as portable
from jbs.backends.hopper import tiling
from jbs.backends.hopper.launch import blanks, descriptor, launch_resident, panels
from jbs.backends.operand import Operand
from jbs.checks import Pair
from jbs_kernels.hopper.products import REACH
from jbs_kernels.hopper.ragged import hopper_ragged_product_kernel, hopper_ragged_sums_kernel
from jbs_kernels.hopper.tensor_cores import HEIGHT

_SQUARE = (HEIGHT.value, HEIGHT.value)


def ragged_product(x: Operand, w: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    tiles = tiling.for_ragged_product(x, w, out, device.target())
    if tiles is None:
        return portable.ragged_product(x, w, bounds, out, precision)
    tables, spec = portable.plan_product(x, w, bounds, out, tiles)
    # Each strip of `x` counts as a block row of its own, since a step may be for one alone.
    a, result = dataclasses.replace(spec.a, block_rows=HEIGHT.value), dataclasses.replace(spec.out, clipped=True)
    spec = dataclasses.replace(spec, a=a, out=result)
    tickets, buffer = blanks([x.data, w.data], 1 + spec.jobs, out.data)
    sources = panels(x.data, _SQUARE), panels(w.data, w.oriented((tiles.depth, tiles.columns)))
    written = tickets, _clipped(buffer, _SQUARE)
    launch_resident(hopper_ragged_product_kernel, sources, tables, written, jobs=spec.jobs, tiles=tiles, SPEC=spec)
    return jax.freeze(buffer)


def ragged_sums(x: Operand, y: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    tiles = tiling.for_ragged_sums(x, y, out, device.target())
    if tiles is None:
        return portable.ragged_sums(x, y, bounds, out, precision)
    tables, spec = portable.plan_sums(x, y, bounds, out, tiles)
    a, b = (dataclasses.replace(side, clipped=True) for side in (spec.a, spec.b))
    spec = dataclasses.replace(spec, a=a, b=b)
    tickets, buffer = blanks([x.data, y.data], 1 + spec.jobs, out.data)
    sources = _clipped(x.data, _SQUARE), _clipped(y.data, (tiles.depth, tiles.columns))
    written = tickets, panels(buffer, _SQUARE)
    launch_resident(hopper_ragged_sums_kernel, sources, tables, written, jobs=spec.jobs, tiles=tiles, SPEC=spec)
    return jax.freeze(buffer)


def _clipped(x: Any, tile: Pair) -> jax_triton.TensorDescriptor:
    """Describes all the rows of `x`, so that each move can choose the row at which TMA stops.

    Row `r` before row `end` lies at `(REACH, end, REACH - end + r)`, which is out of bounds from `end` on. The first
    coordinate takes away `REACH` rows again, since addresses wrap around at 2^64.
    """
    width, reach = x.shape[-1], REACH.value
    return descriptor(x, (reach + 1, reach + 1, reach, width), (2**64 // reach - width, width, width, 1), tile)
