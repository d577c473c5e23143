"""Reads and writes rows of a table that is chosen at run time, so that all the tables of one width share a loop.

XLA compiles each loop, and each operation on a new shape, on its own. Only the gathers and scatters here are repeated
for every table. They call `lax` directly, because tracing `x.at[...]` takes as long as compiling it.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# Each branch of a switch takes and returns all of its tables, so one flat switch would be quadratic in size.
_BRANCHES = 10


def by_width(widths: Iterable[int]) -> dict[int, list[int]]:
    """The positions of each width other than 0."""
    groups: dict[int, list[int]] = {}
    for index, width in enumerate(widths):
        groups.setdefault(width, []).append(index)
    return {width: members for width, members in groups.items() if width}


def row_indices(batch_index: jax.Array, rows: jax.Array) -> jax.Array:
    """The `[size, 2]` indices of some rows of one batch element."""
    return jnp.stack([jnp.broadcast_to(batch_index, rows.shape), rows], -1)


def gather(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Reads rows of a `[batch, rows, ...]` array. An index out of range reads the nearest row."""
    numbers = jax.lax.GatherDimensionNumbers(tuple(range(1, x.ndim - 1)), (0, 1), (0, 1))
    return jax.lax.gather(x, indices, numbers, (1, 1, *x.shape[2:]), mode="clip")


def scatter(x: jax.Array, indices: jax.Array, values: jax.Array, *, adds: bool = False) -> jax.Array:
    """Writes rows of a `[batch, rows, ...]` array, or adds to them. A negative index is dropped."""
    numbers = jax.lax.ScatterDimensionNumbers(tuple(range(1, x.ndim - 1)), (0, 1), (0, 1))
    return (jax.lax.scatter_add if adds else jax.lax.scatter)(x, indices, values, numbers, mode="drop")


def read_one(tables: Sequence[jax.Array], which: jax.Array, indices: jax.Array) -> jax.Array:
    """Gathers from `tables[which]`."""
    return jax.lax.switch(which, [functools.partial(gather, table) for table in tables], indices)


def read_scalars(states: Sequence[jax.Array], which: jax.Array, indices: jax.Array) -> jax.Array:
    """Acts as `read_one` on `[batch, rows]` arrays. They are so cheap to read that one kernel reads several."""

    def branch(group: Sequence[jax.Array], within: jax.Array) -> jax.Array:
        return jax.lax.select_n(within, *(gather(state, indices) for state in group))

    groups = [states[first : first + _BRANCHES] for first in range(0, len(states), _BRANCHES)]
    return jax.lax.switch(which // _BRANCHES, [functools.partial(branch, x) for x in groups], which % _BRANCHES)


def update_one(update: Callable[..., Any], targets: list[Any], which: jax.Array, *args: Any) -> list[Any]:
    """Replaces `targets[which]` by `update(targets[which], *args)`, in place."""
    if len(targets) == 1:
        return [update(targets[0], *args)]
    size = -(-len(targets) // _BRANCHES)

    def branch(first: int, targets: list[Any], within: jax.Array, *args: Any) -> list[Any]:
        changed = update_one(update, targets[first : first + size], within, *args)
        return targets[:first] + changed + targets[first + size :]

    branches = [functools.partial(branch, first) for first in range(0, len(targets), size)]
    return jax.lax.switch(which // size, branches, targets, which % size, *args)
