"""Launches Hopper's kernels for products with one sparse matrix, or hands the work to the portable ones."""

import math
from typing import Any

import jax
from jax.lax import Precision

from jbs.backends import device
from jbs.backends.gpu import products as portable
from jbs.backends.gpu.describe import Batches
from jbs.backends.hopper import strips, tiling
from jbs.backends.hopper.launch import blanks, launch_resident, panels
from jbs.backends.operand import Operand
from jbs.layout import grid_of
from jbs_kernels.hopper.sample import hopper_sample_kernel
from jbs_kernels.hopper.tensor_cores import HEIGHT
from jbs_kernels.hopper.walk import hopper_walk_kernel
from jbs_kernels.specs import Matrix, Product, Tiles


def matmul(a: Operand, b: Operand, out: Operand, precision: Precision) -> jax.Array:
    result = _product(a, b, out)
    return portable.matmul(a, b, out, precision) if result is None else result


def linear(x: Operand, weight: Operand, out: Operand, bias: jax.Array, precision: Precision) -> jax.Array:
    result = _product(x, weight, out, bias)
    return portable.linear(x, weight, out, bias, precision) if result is None else result


def _product(a: Operand, b: Operand, out: Operand, *bias: jax.Array) -> jax.Array | None:
    """None if Hopper's kernels do not serve. Only a dense result takes a bias."""
    # The kernels take the second operand transposed, so swapping the two transposes the result.
    operands = (b.T, a, out.T) if b.is_sparse else (a, b.T, out)
    batches = Batches.of(*operands)
    tiles = tiling.choose(*operands, batches, device.target())
    if tiles is None:
        return None
    return _sample(*operands, batches, tiles) if out.is_sparse else _walk(*operands, batches, tiles, *bias)


def _walk(a: Operand, b: Operand, out: Operand, batches: Batches, tiles: Tiles, *bias: jax.Array) -> jax.Array:
    # A static layout's order costs nothing at run time.
    order = (strips.order_of(a),) if a.pattern.is_static and batches.summed == 1 else ()
    jobs = batches.matrices * math.prod(grid_of(out.shape, (tiles.rows, tiles.columns * tiles.cluster)))
    spec = Product(*_described(a, b, out, batches), batches.summed, jobs)
    return _run(hopper_walk_kernel, (a, b, out), (a.lines, order, bias), batches, spec, tiles)


def _sample(a: Operand, b: Operand, out: Operand, batches: Batches, tiles: Tiles) -> jax.Array:
    groups = portable.groups_of(out.lines[0], *out.coordinates, tiles.columns // out.block[1], tiles)
    count = groups[0].shape[-1]
    jobs = batches.matrices * count * (out.block[0] // tiles.rows)
    spec = Product(*_described(a, b, out, batches), batches.summed, jobs, count)
    return _run(hopper_sample_kernel, (a, b, out), (out.coordinates, groups), batches, spec, tiles)


def _run(
    kernel: Any, operands: tuple[Operand, ...], lookups: tuple[Any, ...], batches: Batches, spec: Product, tiles: Tiles
) -> jax.Array:
    a, b, out = operands
    flags = batches.overflow(a.layout, out.layout)
    tickets, result = blanks([a.data, b.data], 1 + (spec.jobs if tiles.cluster > 1 else 0), out.data)
    sources = (
        panels(a.data, a.oriented((HEIGHT.value, tiles.depth))),
        panels(b.data, b.oriented((out.block[1] if out.is_sparse else tiles.columns, tiles.depth))),
    )
    written = tickets, panels(result, (HEIGHT.value, HEIGHT.value))
    lookups += (() if flags is None else (flags,),)
    launch_resident(kernel, sources, lookups, written, jobs=spec.jobs, tiles=tiles, SPEC=spec)
    return jax.freeze(result)


def _described(a: Operand, b: Operand, out: Operand, batches: Batches) -> tuple[Matrix, Matrix, Matrix]:
    """TMA sees to the edges, so no matrix counts as ragged."""
    return batches.describe(a, (1, 1)), batches.describe(b, (1, 1)), batches.describe(out, (1, 1))
