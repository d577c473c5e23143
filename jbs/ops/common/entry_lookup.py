"""Looks up single entries of a batch of block-sparse matrices in plain JAX, by slot map or by block CSR search.

A `Matrices` value selects matrices of the batch. It has one index array for each batch axis, and these broadcast
against each other.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core.operand import Operand, slot_map, sum_dtype

type Matrices = Sequence[Any]


def all_matrices(batch: Shape, trailing: int) -> list[Any]:
    """Selects every matrix of a batch, with indices that broadcast against arrays of `trailing` further axes."""
    return [jnp.expand_dims(x, range(-trailing, 0)) for x in jnp.indices(batch, jnp.int32, sparse=True)]


def flat_batch_index(batch: Shape, matrices: Matrices) -> Any:
    """The flat index of `matrices` in an array with that batch shape, whose axes of size 1 broadcast."""
    offsets = (index * math.prod(batch[axis + 1 :]) for axis, index in enumerate(matrices) if batch[axis] > 1)
    return sum(offsets, jnp.int32(0))


def locate(x: Operand, matrices: Matrices, rows: jax.Array, columns: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The indices of entries in `flat(x.data)`, and whether each is stored. The entries must lie inside the matrix."""
    (row, row_in_block), (column, column_in_block) = jnp.divmod(rows, x.block[0]), jnp.divmod(columns, x.block[1])
    layout_index, rank = flat_batch_index(x.layout_batch, matrices), len(x.layout_batch)
    index_arrays = [jnp.asarray(t).reshape((-1, *t.shape[rank:])) for t in slot_map(x)]

    def read(which: int, *index: jax.Array) -> jax.Array:
        return index_arrays[which].at[(layout_index, *index)].get(mode="clip", wrap_negative_indices=False)

    if len(index_arrays) == 1:  # a slot for each block of the grid
        slot = read(0, row, column)
    else:  # a binary search in the block CSR indices, `(starts, columns)`
        slot, end = read(0, row), read(0, row + 1)
        for bit in reversed(range(min(x.pattern.capacity, x.pattern.grid[1]).bit_length())):
            last = slot + ((1 << bit) - 1)
            slot = jnp.where((last < end) & (read(1, last) < column), last + 1, slot)
        slot = jnp.where((slot < end) & (read(1, slot) == column), slot, -1)
    return [flat_batch_index(x.data_batch, matrices), slot, row_in_block, column_in_block], slot >= 0


def flat(blocks: jax.Array) -> jax.Array:
    """Merges the batch axes of `blocks` into one, which gives `[matrices, capacity, bm, bn]`."""
    return blocks.reshape((math.prod(blocks.shape[:-3]), *blocks.shape[-3:]))


def sum_over_batch(summand: Callable[[list[Any]], jax.Array], joint: Shape, result: Shape, trailing: int) -> jax.Array:
    """Sums `summand(matrices)` over the batch axes where `result` is smaller than `joint`, one summand at a time."""
    axes = [axis for axis, size in enumerate(joint) if size != result[axis]]
    sizes, first = tuple(joint[axis] for axis in axes), summand(all_matrices(result, trailing))

    def add(count: jax.Array, acc: jax.Array) -> jax.Array:
        matrices = all_matrices(result, trailing)
        for axis, index in zip(axes, jnp.unravel_index(count, sizes), strict=True):
            matrices[axis] += index.astype(jnp.int32)
        return acc + summand(matrices).astype(acc.dtype)

    if not axes:
        return first
    return jax.lax.fori_loop(1, math.prod(sizes), add, first.astype(sum_dtype(first.dtype))).astype(first.dtype)
