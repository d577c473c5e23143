"""Enumerates the block products of an SpMM, SDDMM or SpGEMM of `a[m, k]` and `b[k, n]` into `out[m, n]`.

With one sparse matrix, there is a work item for each of its blocks. With two, there is one for each pair of blocks that
have the same coordinate on the shared axis. With three, the two that make the fewest pairs drive the enumeration, and
the block of the third is looked up.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import MAX_EXTENT, is_traced
from jbs.core.operand import Operand
from jbs.sparse import block_csr, padding
from jbs.sparse.block_csr import IndexArray

# A chunk of work items. An axis's name, such as "m", maps to their block coordinates along that axis. A matrix's name,
# such as "mk", maps to their slots in that matrix. A slot of -1 marks an item to skip.
type WorkItems = dict[str, jax.Array]
# The number of work items, and a function from their indices to the items.
type WorkList = tuple[Any, Callable[[jax.Array], WorkItems]]


def work_lists(sparse: dict[str, Operand], rank: int) -> Iterator[WorkList]:
    """Yields work lists that together cover the product.

    Args:
        sparse: The sparse matrices, each under the names of its axes.
        rank: The number of batch axes.
    """
    if len(sparse) < 3:
        yield from _driven_by(sparse, rank)
        return

    def with_third_slot(third: str, items_at: Callable[[jax.Array], WorkItems], item_indices: jax.Array) -> WorkItems:
        items, axes = items_at(item_indices), sparse[third].oriented(third)
        return items | {third: block_csr.find(sparse[third].pattern.tables, items[axes[0]], items[axes[1]])}

    choices = [{name: sparse[name] for name in pair} for pair in itertools.combinations(sparse, 2)]
    costs = [_max_pairs(drivers) for drivers in choices]
    xp = block_csr.namespace(costs)
    best = xp.argmin(xp.stack(costs))
    for choice, drivers in enumerate(choices):
        if is_traced(best) or best == choice:
            (third,) = sparse.keys() - drivers.keys()
            for count, items_at in _driven_by(drivers, rank):
                yield jnp.where(best == choice, count, 0), functools.partial(with_third_slot, third, items_at)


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


def _driven_by(drivers: dict[str, Operand], rank: int) -> Iterator[WorkList]:
    """The work lists for the blocks of one sparse matrix, or for the matching pairs of blocks of two."""
    (name, first), *others = drivers.items()
    capacity = first.pattern.capacity
    coordinates = dict(zip(name, (padding.with_rank(indices, rank + 1) for indices in first.coordinates), strict=True))

    def blocks_at(slots: jax.Array) -> WorkItems:
        items = {axis: block_csr.take(indices, slots) for axis, indices in coordinates.items()}
        return items | {name: jnp.where(items[name[0]] >= 0, slots, -1)}

    if not others:
        yield jnp.minimum(jnp.max(first.pattern.nnz), capacity), blocks_at
        return

    other_name, other = others[0]
    (shared,), (free,) = set(name) & set(other_name), set(other_name) - set(name)
    starts, free_coordinates, *order = _csr_along(shared, other_name, other)
    longest = min(other.pattern.capacity, max(other.pattern.grid))

    def pairs(offset: int, shared_coordinates: jax.Array) -> WorkList:
        begin, end = block_csr.take(starts, shared_coordinates), block_csr.take(starts, shared_coordinates + 1)
        counts = jnp.where(shared_coordinates >= 0, jnp.clip(end - begin, 0, longest), 0)
        ends = jnp.cumsum(counts, axis=-1, dtype=jnp.int32)

        def pairs_at(item_indices: jax.Array) -> WorkItems:
            owner = block_csr.count_below(ends, item_indices + 1)
            position = item_indices - block_csr.take(ends - counts, owner) + block_csr.take(begin, owner)
            position = jnp.where(item_indices < ends[..., -1:], position, -1)
            slots = block_csr.take(order[0], position) if order else position
            return blocks_at(offset + owner) | {free: block_csr.take(free_coordinates, position), other_name: slots}

        return ends.max(), pairs_at

    slots_per_list = MAX_EXTENT // max(longest, 1)  # so that the index of a pair fits int32
    for offset in range(0, capacity, slots_per_list):
        yield pairs(offset, coordinates[shared][..., offset : offset + slots_per_list])
