"""Grouped GEMM and its weight gradient in plain JAX, as a loop over tiles of rows that each belong to one group."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape
from jbs.core.operand import joint_batch
from jbs.ops.common.einsum import einsum_float32
from jbs.ops.ragged_dot.groups import first_tiles
from jbs.ops.ragged_dot.problem import Arrays, Product, WeightGradient

# A taller tile multiplies no faster, and wastes more at the end of a group.
_MAX_TILE_ROWS = 256


class Tile(NamedTuple):
    batch: tuple[jax.Array, ...]  # its index along each batch axis
    group: jax.Array
    first_row: jax.Array  # moved up at the end of the matrix, so that the tile fits
    row_mask: jax.Array  # [rows, 1]: which of its rows this tile computes

    def start_indices(self, x: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        """The start indices of a slice of `x`, which may broadcast along the batch axes. `rest` follows those axes."""
        batch = [index % size for index, size in zip(self.batch, x.shape, strict=False)]
        return [*batch, *rest] + [jnp.int32(0)] * (x.ndim - len(batch) - len(rest))

    def rows_of(self, x: jax.Array, rows: jax.Array | None = None) -> jax.Array:
        """This tile's rows of `x`, or those that its entries of `rows` name."""
        if rows is not None:
            matrix = tuple(self.start_indices(x)[:-2])
            return x.at[(*matrix, self.rows_of(rows[..., None])[:, 0])].get(mode="promise_in_bounds")
        shape = len(self.row_mask), x.shape[-1]
        return jax.lax.dynamic_slice(x, self.start_indices(x, self.first_row), (1,) * (x.ndim - 2) + shape).reshape(
            shape
        )

    def matrix_of(self, w: jax.Array) -> jax.Array:
        shape = w.shape[-2:]
        return jax.lax.dynamic_slice(w, self.start_indices(w, self.group), (1,) * (w.ndim - 2) + shape).reshape(shape)

    def write(self, into: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
        """Returns `into` with `values` written at `index` along the first axis after the batch axes."""
        values = jnp.expand_dims(values, range(into.ndim - 2))
        return jax.lax.dynamic_update_slice(into, values, self.start_indices(into, index))


def _for_each_tile[State](
    bounds: jax.Array, batch: Shape, rows: int, update: Callable[[Tile, State], State], state: State
) -> State:
    """Applies `state = update(tile, state)` for every tile of every group, in each matrix of the batch."""
    groups = bounds.shape[-1] - 1
    block_m = min(1 << max(rows // groups // 2, 7).bit_length(), _MAX_TILE_ROWS, rows)
    bounds = jnp.broadcast_to(bounds, (*batch, groups + 1)).reshape(math.prod(batch), groups + 1)
    tile_offsets = first_tiles(bounds, block_m)

    def matrix_step(matrix: jax.Array, state: State) -> State:
        batch_index = tuple(matrix // math.prod(batch[axis + 1 :]) % size for axis, size in enumerate(batch))
        starts = tile_offsets[matrix]

        def step(tile_m: jax.Array, state: State) -> State:
            group = jnp.searchsorted(starts, tile_m, side="right", method="scan_unrolled").astype(jnp.int32) - 1
            begin = bounds[matrix, group] + (tile_m - starts[group]) * block_m
            first_row = jnp.minimum(begin, rows - block_m)
            row_indices = first_row + np.arange(block_m, dtype=np.int32)[:, None]
            return update(
                Tile(batch_index, group, first_row, (row_indices >= begin) & (row_indices < bounds[matrix, group + 1])),
                state,
            )

        return jax.lax.fori_loop(jnp.int32(0), starts[-1], step, state)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(bounds)), matrix_step, state)


def product(problem: Product) -> tuple[Arrays, jax.Array | None]:
    out, values, (stored, reductions) = problem.out, problem.whole_row_values, problem.counts
    formula = "mk,nk->mn" if problem.w.transposed else "mk,kn->mn"

    def update(tile: Tile, results: Arrays) -> Arrays:
        xs = [tile.rows_of(x.data, problem.rows) for x in problem.xs] * problem.sides
        tiles: Arrays = [
            einsum_float32(formula, x, tile.matrix_of(w.data), problem.precision)
            for x, w in zip(xs, problem.ws, strict=True)
        ]
        tiles = [functools.reduce(operator.add, tiles)] if problem.sides == 1 else tiles
        if problem.biases:
            tiles = [
                x + tile.matrix_of(b[..., None, :]).astype(x.dtype) for x, b in zip(tiles, problem.biases, strict=True)
            ]
        if problem.epilogue is not None:
            tiles, reduced = problem.epilogue(tiles, [tile.rows_of(x[..., None]) for x in values])
            tiles = [*tiles, *(x[:, None] for x in reduced)]
        olds = [tile.rows_of(x) for x in results]
        tiles = tiles if problem.adds is None else [tiles[0] + olds[0]]
        return [
            tile.write(result, tile.first_row, jnp.where(tile.row_mask, new, old))
            for result, new, old in zip(results, tiles, olds, strict=True)
        ]

    per_row = jnp.zeros((*out.data.shape[:-1], 1), jnp.float32)
    initial: Arrays = [_initial(problem)] * stored + [per_row] * reductions
    results = _for_each_tile(problem.bounds.data, out.data_batch, out.shape[0], update, initial)
    parts = jnp.stack([x.T for x in results[stored:]]) if reductions else None
    return [x.astype(problem.dtype) for x in results[:stored]], parts


def weight_gradient(problem: WeightGradient) -> jax.Array:
    x, y, bounds, formula = problem.x, problem.y, problem.bounds, "mk,mn->nk" if problem.out.transposed else "mk,mn->kn"

    def update(tile: Tile, acc: jax.Array) -> jax.Array:
        left, right = tile.rows_of(x.data, problem.rows), tile.rows_of(y.data)
        left, right = (jnp.where(tile.row_mask, side, 0) for side in (left, right))
        return tile.write(
            acc, tile.group, tile.matrix_of(acc) + einsum_float32(formula, left, right, problem.precision)
        )

    sums = _for_each_tile(bounds.data, joint_batch(x, y, bounds), y.shape[0], update, _initial(problem))
    return sums.astype(problem.out.data.dtype)


def _initial(problem: Product | WeightGradient) -> jax.Array:
    """A result is built in float32, because XLA's CPU backend would convert a whole 16-bit array for each update."""
    zeros = jnp.zeros(problem.out.data.shape, jnp.float32)
    return zeros if problem.adds is None else jnp.where(problem.adds, problem.into[0], zeros)
