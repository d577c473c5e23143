"""Products of groups of rows in plain JAX, as a loop over tiles of rows that each lie in one group."""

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
_TALLEST = 256


class Tile(NamedTuple):
    batch: tuple[jax.Array, ...]  # its place along each batch axis
    group: jax.Array
    top: jax.Array  # its first row. At the end of the matrix it starts early, so that it fits.
    is_own: jax.Array  # [rows, 1]: whether it is the one to compute each row

    def corner(self, x: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        """Where it starts in an array that may broadcast along the batch axes."""
        batch = [place % size for place, size in zip(self.batch, x.shape, strict=False)]
        return [*batch, *rest] + [jnp.int32(0)] * (x.ndim - len(batch) - len(rest))

    def rows_of(self, x: jax.Array) -> jax.Array:
        shape = len(self.is_own), x.shape[-1]
        return jax.lax.dynamic_slice(x, self.corner(x, self.top), (1,) * (x.ndim - 2) + shape).reshape(shape)

    def matrix_of(self, w: jax.Array) -> jax.Array:
        shape = w.shape[-2:]
        return jax.lax.dynamic_slice(w, self.corner(w, self.group), (1,) * (w.ndim - 2) + shape).reshape(shape)

    def written(self, into: jax.Array, place: jax.Array, values: jax.Array) -> jax.Array:
        values = jnp.expand_dims(values, range(into.ndim - 2))
        return jax.lax.dynamic_update_slice(into, values, self.corner(into, place))


def _fold(
    bounds: jax.Array, batch: Shape, rows: int, update: Callable[[Tile, jax.Array], jax.Array], state: jax.Array
) -> jax.Array:
    groups = bounds.shape[-1] - 1
    height = min(1 << max(rows // groups // 2, 7).bit_length(), _TALLEST, rows)
    bounds = jnp.broadcast_to(bounds, (*batch, groups + 1)).reshape(math.prod(batch), groups + 1)
    firsts = first_tiles(bounds, height)

    def of_matrix(matrix: jax.Array, state: jax.Array) -> jax.Array:
        places = tuple(matrix // math.prod(batch[axis + 1 :]) % size for axis, size in enumerate(batch))
        starts = firsts[matrix]

        def step(turn: jax.Array, state: jax.Array) -> jax.Array:
            group = jnp.searchsorted(starts, turn, side="right", method="scan_unrolled").astype(jnp.int32) - 1
            begin = bounds[matrix, group] + (turn - starts[group]) * height
            top = jnp.minimum(begin, rows - height)
            lines = top + np.arange(height, dtype=np.int32)[:, None]
            return update(Tile(places, group, top, (lines >= begin) & (lines < bounds[matrix, group + 1])), state)

        return jax.lax.fori_loop(jnp.int32(0), starts[-1], step, state)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(bounds)), of_matrix, state)


def ragged_dot(x: Operand, w: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    formula = "mk,nk->mn" if w.transposed else "mk,kn->mn"

    def update(tile: Tile, result: jax.Array) -> jax.Array:
        product = einsum_float32(formula, tile.rows_of(x.data), tile.matrix_of(w.data), precision)
        return tile.written(result, tile.top, jnp.where(tile.is_own, product, tile.rows_of(result)))

    # In float32, as XLA's CPU backend would convert the whole of a narrower array for each update.
    zeros = jnp.zeros(out.data.shape, jnp.float32)
    return _fold(bounds.data, out.data_batch, x.shape[0], update, zeros).astype(out.data.dtype)


def weight_gradient(x: Operand, y: Operand, bounds: Operand, out: Operand, precision: Precision) -> jax.Array:
    def update(tile: Tile, sums: jax.Array) -> jax.Array:
        left, right = (jnp.where(tile.is_own, tile.rows_of(side.data), 0) for side in (x, y))
        return tile.written(
            sums, tile.group, tile.matrix_of(sums) + einsum_float32("mk,mn->kn", left, right, precision)
        )

    zeros = jnp.zeros(out.data.shape, jnp.float32)
    return _fold(bounds.data, joint_batch(x, y, bounds), x.shape[0], update, zeros).astype(out.data.dtype)
