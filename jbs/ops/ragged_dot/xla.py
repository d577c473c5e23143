"""Grouped GEMM and its weight gradient in plain JAX, as a loop over tiles of rows that each belong to one group."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jbs.base.checks import Shape
from jbs.core.operand import Operand, joint_batch
from jbs.ops.common.einsum import einsum_float32
from jbs.ops.ragged_dot.groups import first_tiles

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

    def rows_of(self, x: jax.Array) -> jax.Array:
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


def _for_each_tile(
    bounds: jax.Array, batch: Shape, rows: int, update: Callable[[Tile, jax.Array], jax.Array], state: jax.Array
) -> jax.Array:
    """Applies `state = update(tile, state)` for every tile of every group, in each matrix of the batch."""
    groups = bounds.shape[-1] - 1
    block_m = min(1 << max(rows // groups // 2, 7).bit_length(), _MAX_TILE_ROWS, rows)
    bounds = jnp.broadcast_to(bounds, (*batch, groups + 1)).reshape(math.prod(batch), groups + 1)
    tile_offsets = first_tiles(bounds, block_m)

    def matrix_step(matrix: jax.Array, state: jax.Array) -> jax.Array:
        batch_index = tuple(matrix // math.prod(batch[axis + 1 :]) % size for axis, size in enumerate(batch))
        starts = tile_offsets[matrix]

        def step(tile_m: jax.Array, state: jax.Array) -> jax.Array:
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


def ragged_dot(x: Operand, w: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    formula = "mk,nk->mn" if w.transposed else "mk,kn->mn"

    def update(tile: Tile, result: jax.Array) -> jax.Array:
        product = einsum_float32(formula, tile.rows_of(x.data), tile.matrix_of(w.data), precision)
        return tile.write(result, tile.first_row, jnp.where(tile.row_mask, product, tile.rows_of(result)))

    # The result is built in float32, because XLA's CPU backend would convert a whole 16-bit array for each update.
    zeros = jnp.zeros(out.data.shape, jnp.float32)
    return _for_each_tile(bounds.data, out.data_batch, x.shape[0], update, zeros).astype(out.data.dtype)


def weight_gradient(x: Operand, y: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    def update(tile: Tile, acc: jax.Array) -> jax.Array:
        left, right = (jnp.where(tile.row_mask, tile.rows_of(side.data), 0) for side in (x, y))
        return tile.write(acc, tile.group, tile.matrix_of(acc) + einsum_float32("mk,mn->kn", left, right, precision))

    zeros = jnp.zeros(out.data.shape, jnp.float32)
    return _for_each_tile(bounds.data, joint_batch(x, y, bounds), x.shape[0], update, zeros).astype(out.data.dtype)
