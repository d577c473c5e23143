"""`Interval`: a range of positions for each query, and the tiles that it reaches when keys lie in any order.

Each tile of queries and each tile of keys is summed up by the ends of its ranges or positions. Comparing those ends
tells whether the interval may hold somewhere in a tile of scores, and whether it surely holds everywhere.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.expressions.binding import Binder, Coordinates
from jbs.expressions.program import Function
from jbs.sparse.block_csr import IndexArray, count_below, take
from jbs.sparse.layout import grid_of

FARTHEST = 2**30  # beyond every position, and every distance between two
# A plan compares every pair of tiles only if they are at most this many for each token, so that its cost stays linear.
_TILES_PER_TOKEN = 8


def in_groups(values: IndexArray, size: int, axis: int = -1) -> IndexArray:
    """Splits an axis into groups of `size`. The last group repeats its last entry."""
    xp, axis = jnp if isinstance(values, jax.Array) else np, axis % values.ndim
    edges = [(0, -length % size if index == axis else 0) for index, length in enumerate(values.shape)]
    padded = xp.pad(values, edges, mode="edge")
    return padded.reshape((*padded.shape[:axis], padded.shape[axis] // size, size, *padded.shape[axis + 1 :]))


class _Test(NamedTuple):
    """Holds for the tiles where `above[column] > floor[row]` and `below[column] < ceiling[row]`."""

    above: jax.Array
    floor: jax.Array
    below: jax.Array
    ceiling: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Interval:
    """`start <= position < stop`."""

    start: jax.Array  # int32 [..., T, 1]
    stop: jax.Array
    positions: jax.Array | None  # int32 [..., 1, S]. None stands for the columns.
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})  # whether a plan's rows are the keys
    # Whether the positions are expected to ascend, so that one range of tiles for each tile row wastes nothing.
    is_sorted: bool = dataclasses.field(default=False, metadata={"static": True})

    def __and__(self, other: Interval) -> Interval:
        checks.broadcast_batches(**{"one mask": self.batch, "another": other.batch})
        with jax.numpy_rank_promotion("allow"):
            return Interval(jnp.maximum(self.start, other.start), jnp.minimum(self.stop, other.stop), self.positions)

    @property
    def batch(self) -> checks.Shape:
        return np.broadcast_shapes(self.start.shape[:-2], self.stop.shape[:-2])

    @property
    def is_of_columns(self) -> bool:
        """Whether each row of a plan sees one range of its columns."""
        return self.positions is None and not self.transposed

    def function(self, shape: Pair) -> Function:
        """The condition itself, for a backend to evaluate."""
        binder = Binder(Coordinates(shape, kv_positions=self.positions))
        is_after, is_before = (
            binder.apply(op, binder.j, binder.load(x)) for op, x in (("ge", self.start), ("lt", self.stop))
        )
        return binder.finish(binder.apply("and", is_after, is_before))

    def is_listed(self, shape: Pair, tile: Pair) -> bool:
        """Whether a plan tests each tile, rather than finding one range of tiles for each tile row."""
        is_range = self.is_of_columns or self.is_sorted
        return not is_range and math.prod(grid_of(shape, tile)) <= _TILES_PER_TOKEN * sum(shape)

    def coverage(self, shape: Pair, tile: Pair, rows: IndexArray, columns: IndexArray) -> list[jax.Array]:
        """Whether it may hold anywhere in each of some tiles, and whether it surely fills each."""
        return [
            (take(test.above, columns) > take(test.floor, rows))
            & (take(test.below, columns) < take(test.ceiling, rows))
            for test in self._tests(shape, tile)
        ]

    def reach(self, shape: Pair, tile: Pair) -> tuple[tuple[IndexArray, IndexArray], tuple[IndexArray, IndexArray]]:
        """For each tile row, a range that contains all the touched tiles, and one that contains only full ones."""
        touched, full = self._tests(shape, tile)

        def running_max(x: jax.Array) -> jax.Array:
            return jax.lax.cummax(x, x.ndim - 1)

        def remaining_min(x: jax.Array) -> jax.Array:
            return jax.lax.cummin(x, x.ndim - 1, reverse=True)

        return (
            (
                count_below(running_max(touched.above), touched.floor + 1),
                count_below(remaining_min(touched.below), touched.ceiling),
            ),
            (
                count_below(remaining_min(full.above), full.floor + 1),
                count_below(running_max(full.below), full.ceiling),
            ),
        )

    def _tests(self, shape: Pair, tile: Pair) -> tuple[_Test, _Test]:
        """The tests for a touched tile and for a full one. `shape` and `tile` are those of the plan."""
        (queries, keys), length = tile[::-1] if self.transposed else tile, shape[not self.transposed]
        start, stop = (in_groups(x[..., 0], queries) for x in jnp.broadcast_arrays(self.start, self.stop))
        positions = jnp.arange(length, dtype=jnp.int32) if self.positions is None else self.positions[..., 0, :]
        positions = in_groups(positions, keys)
        any_start, any_stop = (
            jnp.where(start < stop, start, FARTHEST).min(-1),
            jnp.where(start < stop, stop, -FARTHEST).max(-1),
        )
        all_start, all_stop = start.max(-1), stop.min(-1)
        least, least_used, most = (
            positions.min(-1),
            jnp.where(positions < 0, FARTHEST, positions).min(-1),
            positions.max(-1),
        )
        if self.transposed:
            return _Test(any_stop, least_used, any_start, most + 1), _Test(all_stop, most, all_start, least + 1)
        return _Test(most + 1, any_start, least_used, any_stop), _Test(least + 1, all_start, most, all_stop)
