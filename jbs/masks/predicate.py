"""`Predicate`: a mask function that the backends evaluate themselves, with a coarse map of where they need not."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.base.sharding import batched
from jbs.expressions.binding import MAX_POSITION
from jbs.expressions.program import Function
from jbs.expressions.tiles import on_tiles
from jbs.masks import constants
from jbs.masks.bitmaps import CELL, EMPTY, FULL
from jbs.sparse.layout import grid_of

PARTIAL = 2
# A large matrix gets cells as large as the smallest tiles of Hopper's kernels, to keep the map small.
_LARGE_CELL, _LARGE_MATRIX = 64, 2**22
# About how many entries are evaluated at once. A GPU never stores them, and needs many to be kept busy.
_CPU_ENTRIES, _GPU_ENTRIES = 2**22, 2**30
_STATIC_CELLS = 2**20


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StaticCells:
    """One matrix's cells as part of the program, so that a plan can be built from them while compiling."""

    shape: Pair
    data: bytes

    @classmethod
    def of(cls, cells: Any) -> "StaticCells":
        return cls(cells.shape, np.asarray(cells).tobytes())

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.frombuffer(self.data, np.int8).reshape(self.shape)

    @property
    def mT(self) -> "StaticCells":
        return self.of(np.asarray(self).T)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Predicate:
    function: Function
    cells: jax.Array | StaticCells  # int8 [..., cell rows, cell columns]: EMPTY, FULL or PARTIAL
    cell: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, function: Function, shape: Pair, *, has_data: bool) -> "Predicate":
        """Evaluates a bound function at every entry of a matrix, which must not be empty.

        `has_data` says that its arrays come from the user, so that other values of them must not recompile.
        """
        cell = _LARGE_CELL if math.prod(shape) > _LARGE_MATRIX else CELL
        count = checks.count(
            f"the number of {cell} x {cell} tiles in a from_mod mask", math.prod(grid_of(shape, (cell, cell)))
        )
        is_static = not has_data and count <= _STATIC_CELLS and all(x.ndim == 2 for x in function.arrays)
        cells = constants.computed_once(_static_cells if is_static else _classified, function, shape, cell)
        return cls(constants.shared(function), cells, cell)

    @classmethod
    def unmapped(cls, function: Function) -> "Predicate":
        """A predicate whose map is one partial cell, so that it is evaluated everywhere."""
        return cls(function, StaticCells.of(np.full((1, 1), PARTIAL, np.int8)), MAX_POSITION)


def _static_cells(function: Function, shape: Pair, cell: int) -> StaticCells:
    return StaticCells.of(_classified(function, shape, cell))


@functools.partial(jax.jit, static_argnums=(1, 2))
@batched(2, gives=2)
def _classified(function: Function, shape: Pair, cell: int) -> jax.Array:
    """Past the matrix's edges, a cell repeats its last row and column."""
    height, width = grid_of(shape, (cell, cell))
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in function.arrays))
    columns = jnp.minimum(jnp.arange(width * cell, dtype=jnp.int32), shape[1] - 1)[None, None]

    def in_chunks(entries: int) -> jax.Array:
        chunks = -(-height // max(entries // max(math.prod(batch) * width * cell**2, 1), 1))
        size = -(-height // chunks)

        def chunk(first: jax.Array | int) -> jax.Array:
            rows = jnp.minimum(first * cell + jnp.arange(size * cell, dtype=jnp.int32), shape[0] - 1)
            (holds,) = on_tiles(function, rows.reshape(size, cell, 1), columns, shape[1])
            by_column = jnp.broadcast_to(holds, (*batch, size, cell, width * cell)).sum(-2, dtype=jnp.int32)
            counts = by_column.reshape((*batch, size, width, cell)).sum(-1)
            return jnp.where(counts == 0, EMPTY, jnp.where(counts == cell**2, FULL, PARTIAL)).astype(jnp.int8)

        if chunks == 1:
            return chunk(0)
        stacked = jnp.moveaxis(jax.lax.map(chunk, size * jnp.arange(chunks, dtype=jnp.int32)), 0, -3)
        return jax.lax.collapse(stacked, -3, -1)[..., :height, :]

    if math.prod(batch + shape) <= _CPU_ENTRIES:
        return in_chunks(_GPU_ENTRIES)
    return jax.lax.platform_dependent(cuda=lambda: in_chunks(_GPU_ENTRIES), default=lambda: in_chunks(_CPU_ENTRIES))
