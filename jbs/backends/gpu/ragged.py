"""Launches the products of groups of rows."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs import checks
from jbs.backends import device
from jbs.backends.gpu import product_tiling as tiling
from jbs.backends.gpu.describe import Batches, product_method, tile_source
from jbs.backends.gpu.launch import launch
from jbs.backends.groups import first_tiles
from jbs.backends.operand import Operand
from jbs.layout import grid_of
from jbs_kernels.ragged import ragged_product_kernel, ragged_sums_kernel
from jbs_kernels.specs import Product, Tiles


def ragged_product(x: Operand, w: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    method = product_method(x.data.dtype, precision)
    tiles = tiling.for_ragged_product(x, w, out, method, device.target())
    tables, spec = plan_product(x, w, bounds, out, tiles)
    source, b = tile_source(w.T, spec.b, tiles.columns, tiles, method)
    options = {"SPEC": dataclasses.replace(spec, b=b), "PRECISION": method}
    return launch(
        ragged_product_kernel, x.data, source, tables, out=out.data, programs=spec.jobs, tiles=tiles, **options
    )


def ragged_sums(x: Operand, y: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    method = product_method(x.data.dtype, precision)
    tiles = tiling.for_ragged_sums(x, out, method, device.target())
    tables, spec = plan_sums(x, y, bounds, out, tiles)
    options = {"SPEC": spec, "PRECISION": method}
    return launch(ragged_sums_kernel, x.data, y.data, tables, out=out.data, programs=spec.jobs, tiles=tiles, **options)


def plan_product(x: Operand, w: Operand, bounds: Operand, out: Operand, tiles: Tiles) -> tuple[Any, Product]:
    """The tables and the description that `tile_of_rows` reads."""
    batches, rows, groups = Batches.of(x, w, bounds, out), x.shape[0], w.data.shape[-3]
    edges = jnp.pad(bounds.data, [(0, 0)] * len(bounds.data_batch) + [(0, 1)], constant_values=rows)
    turns = min(rows // tiles.rows + groups + 1, rows)
    across = -(-out.shape[1] // (tiles.columns * tiles.cluster))
    spec = Product(
        dataclasses.replace(batches.describe(x, (1, tiles.depth)), table_map=batches.map_to(bounds.data_batch)),
        batches.describe(w.T, (tiles.columns, tiles.depth)),
        batches.describe(out, (1, tiles.columns)),
        summed=1,
        jobs=checks.count("the number of tiles in the result", batches.matrices * turns * across),
        groups=groups,
        turns=turns,
    )
    return (edges, first_tiles(edges, tiles.rows)), spec


def plan_sums(x: Operand, y: Operand, bounds: Operand, out: Operand, tiles: Tiles) -> tuple[Any, Product]:
    """The tables and the description that `tile_of_sums` reads."""
    batches, groups = Batches.of(x, y, bounds, out), out.data.shape[-3]
    summed = [axis for axis, size in enumerate(batches.result) if size == 1]
    sizes = jnp.diff(bounds.data).sum(summed, dtype=jnp.float32, keepdims=True)
    order = jnp.broadcast_to(jnp.argsort(-sizes, axis=-1).astype(jnp.int32), (*batches.result, groups))
    per_group = math.prod(grid_of(out.shape, (tiles.rows, tiles.columns * tiles.cluster)))
    spec = Product(
        dataclasses.replace(batches.describe(x.T, (tiles.rows, 1)), table_map=batches.map_to(bounds.data_batch)),
        batches.describe(y.T, (tiles.columns, 1)),
        batches.describe(out, (tiles.rows, tiles.columns)),
        summed=batches.summed,
        jobs=checks.count("the number of tiles in the result", batches.matrices * groups * per_group),
        groups=groups,
    )
    return (bounds.data, order), spec
