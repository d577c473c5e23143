"""Enumerates the block products of an SpMM, SDDMM or SpGEMM of `a[m, k]` and `b[k, n]` into `out[m, n]`.

With one sparse matrix, there is a work item for each of its blocks. With two, there is one for each pair of blocks that
have the same coordinate on the shared axis. With three, the two that make the fewest pairs drive the enumeration, and
the block of the third is looked up.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import is_traced
from jbs.core.operand import Operand
from jbs.sparse import block_csr, padding
from jbs.sparse.block_csr import IndexArray

# A chunk of work items. An axis's name, such as "m", maps to their block coordinates along that axis. A matrix's name,
# such as "mk", maps to their slots in that matrix. A slot of -1 marks an item to skip.
type WorkItems = dict[str, jax.Array]
# Takes a chunk of work items and the state, and returns the next state.
type Step = Callable[[WorkItems, jax.Array], jax.Array]

# Pairs are numbered in int32, so they are enumerated in rounds of about this many.
_PAIRS_IN_A_ROUND = 2**30


def for_each_chunk(sparse: dict[str, Operand], rank: int, chunk: int, step: Step, state: jax.Array) -> jax.Array:
    """Folds `step` over chunks of work items that together cover the product.

    Args:
        sparse: The sparse matrices, each under the names of its axes.
        rank: The number of batch axes.
        chunk: The number of items in a chunk.
        step: What to do with a chunk.
        state: The first state.
    """
    if len(sparse) < 3:
        return _driven_by(sparse, rank, chunk, step, state)

    def with_third_slot(third: str, items: WorkItems, state: jax.Array) -> jax.Array:
        axes = sparse[third].oriented(third)
        return step(
            items | {third: block_csr.find(sparse[third].pattern.tables, items[axes[0]], items[axes[1]])}, state
        )

    choices = [{name: sparse[name] for name in pair} for pair in itertools.combinations(sparse, 2)]
    costs = [_max_pairs(drivers) for drivers in choices]
    xp = block_csr.namespace(costs)
    best = xp.argmin(xp.stack(costs))
    for choice, drivers in enumerate(choices):
        if is_traced(best) or best == choice:
            (third,) = sparse.keys() - drivers.keys()
            state = _driven_by(drivers, rank, chunk, functools.partial(with_third_slot, third), state, best == choice)
    return state


def _csr_along(axis: str, name: str, x: Operand) -> tuple[IndexArray, ...]:
    """The block CSR or CSC indices of `x`, whichever are compressed along `axis`."""
    return (x if name[0] == axis else x.T).csr


def _max_pairs(drivers: dict[str, Operand]) -> IndexArray:
    """Estimates the number of matching pairs of blocks in two matrices, as a maximum over the batch."""
    (shared,) = set.intersection(*map(set, drivers))
    starts = [_csr_along(shared, name, x)[0] for name, x in drivers.items()]
    xp = block_csr.namespace(starts)
    left, right = xp.broadcast_arrays(*(xp.diff(indices).astype(np.float32) for indices in starts))
    return (left * right).sum(-1).max()


def _driven_by(
    drivers: dict[str, Operand], rank: int, chunk: int, step: Step, state: jax.Array, is_chosen: Any = True
) -> jax.Array:
    """`for_each_chunk` over the blocks of one sparse matrix, or over the matching pairs of blocks of two."""
    (name, first), *others = drivers.items()
    capacity = first.pattern.capacity
    coordinates = dict(zip(name, (padding.with_rank(indices, rank + 1) for indices in first.coordinates), strict=True))

    def fold(count: Any, items_at: Callable[[jax.Array], WorkItems], state: jax.Array) -> jax.Array:
        lanes = padding.with_rank(jnp.arange(chunk, dtype=jnp.int32), rank + 1)
        steps = jnp.where(is_chosen, -(-count // chunk), 0).astype(jnp.int32)
        return jax.lax.fori_loop(jnp.int32(0), steps, lambda index, x: step(items_at(index * chunk + lanes), x), state)

    def blocks_at(slots: jax.Array) -> WorkItems:
        items = {axis: block_csr.take(indices, slots) for axis, indices in coordinates.items()}
        return items | {name: jnp.where(items[name[0]] >= 0, slots, -1)}

    if not others:
        return fold(jnp.minimum(jnp.max(first.pattern.nnz), capacity), blocks_at, state)

    other_name, other = others[0]
    (shared,), (free,) = set(name) & set(other_name), set(other_name) - set(name)
    starts, free_coordinates, *order = _csr_along(shared, other_name, other)
    longest = min(other.pattern.capacity, max(other.pattern.grid))
    begin, end = (block_csr.take(starts, coordinates[shared] + side) for side in (0, 1))
    matches = jnp.where(coordinates[shared] >= 0, jnp.clip(end - begin, 0, longest), 0)

    def over_pairs(counts: jax.Array, state: jax.Array) -> jax.Array:
        ends = jnp.cumsum(counts, axis=-1, dtype=jnp.int32)

        def pairs_at(item_indices: jax.Array) -> WorkItems:
            owner = block_csr.count_below(ends, item_indices + 1)
            position = item_indices - block_csr.take(ends - counts, owner) + block_csr.take(begin, owner)
            position = jnp.where(item_indices < ends[..., -1:], position, -1)
            slots = block_csr.take(order[0], position) if order else position
            return blocks_at(owner) | {free: block_csr.take(free_coordinates, position), other_name: slots}

        return fold(ends.max(), pairs_at, state)

    def one_round(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        left, state = carry
        before = jnp.cumsum(left, axis=-1, dtype=jnp.int32) - left  # It passes the limit before it can wrap.
        counts = jnp.where(jax.lax.cummax(before, rank) < _PAIRS_IN_A_ROUND, left, 0)
        return left - counts, over_pairs(counts, state)

    if capacity * longest <= _PAIRS_IN_A_ROUND:
        return over_pairs(matches, state)
    return jax.lax.while_loop(lambda carry: carry[0].any(), one_round, (matches, state))[1]
