"""Finds entries in any matrix of a batch. A matrix is named by one index array for each batch axis; all broadcast."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core.operand import Operand, slot_map, sum_dtype

type Matrices = Sequence[Any]


def every(batch: Shape, trailing: int) -> list[Any]:
    """Names each matrix of a batch, to broadcast against arrays with `trailing` further axes."""
    return [jnp.expand_dims(x, range(-trailing, 0)) for x in jnp.indices(batch, jnp.int32, sparse=True)]


def number(batch: Shape, matrices: Matrices) -> Any:
    """The place of the matrices in an array with that batch shape, which broadcasts where it has size 1."""
    terms = (index * math.prod(batch[axis + 1 :]) for axis, index in enumerate(matrices) if batch[axis] > 1)
    return sum(terms, jnp.int32(0))


def locate(x: Operand, matrices: Matrices, rows: jax.Array, columns: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """Where entries lie in `flat(x.data)`, and whether they are stored. They must not be outside the matrix."""
    (row, down), (column, across) = jnp.divmod(rows, x.block[0]), jnp.divmod(columns, x.block[1])
    table, rank = number(x.layout_batch, matrices), len(x.layout_batch)
    tables = [jnp.asarray(t).reshape((-1, *t.shape[rank:])) for t in slot_map(x)]

    def read(which: int, *index: jax.Array) -> jax.Array:
        return tables[which].at[(table, *index)].get(mode="clip", wrap_negative_indices=False)

    if len(tables) == 1:
        slot = read(0, row, column)
    else:
        slot, end = read(0, row), read(0, row + 1)
        for bit in reversed(range(min(x.pattern.capacity, x.pattern.grid[1]).bit_length())):
            last = slot + ((1 << bit) - 1)
            slot = jnp.where((last < end) & (read(1, last) < column), last + 1, slot)
        slot = jnp.where((slot < end) & (read(1, slot) == column), slot, -1)
    return [number(x.data_batch, matrices), slot, down, across], slot >= 0


def flat(blocks: jax.Array) -> jax.Array:
    """`[matrices, capacity, bm, bn]`."""
    return blocks.reshape((math.prod(blocks.shape[:-3]), *blocks.shape[-3:]))


def summed(term: Callable[[list[Any]], jax.Array], joint: Shape, result: Shape, trailing: int) -> jax.Array:
    """The sum of `term(matrices)` over the batch axes where `result` is smaller than `joint`, a term at a time."""
    axes = [axis for axis, size in enumerate(joint) if size != result[axis]]
    sizes, first = tuple(joint[axis] for axis in axes), term(every(result, trailing))

    def add(count: jax.Array, total: jax.Array) -> jax.Array:
        matrices = every(result, trailing)
        for axis, index in zip(axes, jnp.unravel_index(count, sizes), strict=True):
            matrices[axis] += index.astype(jnp.int32)
        return total + term(matrices).astype(total.dtype)

    if not axes:
        return first
    return jax.lax.fori_loop(1, math.prod(sizes), add, first.astype(sum_dtype(first.dtype))).astype(first.dtype)
