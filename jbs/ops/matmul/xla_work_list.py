"""Lists the items of work in a product of `a[m, k]` and `b[k, n]` into `out[m, n]`.

With one sparse matrix there is an item for each of its blocks. With two, there is one for each pair
of blocks that meet. With three, the two that make the fewest pairs lead, and the third is looked up.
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

# Where some items lie. An axis's name gives their block coordinate along it, and a matrix's axes
# ("mk", say) give their slot in that matrix. A slot of -1 marks an item that is no work.
type Items = dict[str, jax.Array]
type Listing = tuple[Any, Callable[[jax.Array], Items]]


def listings(sparse: dict[str, Operand], rank: int) -> Iterator[Listing]:
    """The work, as runs of items: how many there are, and a function from their numbers to the items.

    Args:
        sparse: The sparse matrices, each under the names of its axes.
        rank: The number of batch axes.
    """
    if len(sparse) < 3:
        yield from _led_by(sparse, rank)
        return

    def completed(third: str, items_at: Callable[[jax.Array], Items], numbers: jax.Array) -> Items:
        items, axes = items_at(numbers), sparse[third].oriented(third)
        return items | {third: block_csr.find(sparse[third].pattern.tables, items[axes[0]], items[axes[1]])}

    choices = [{name: sparse[name] for name in pair} for pair in itertools.combinations(sparse, 2)]
    costs = [_most_pairs(leaders) for leaders in choices]
    xp = block_csr.namespace(costs)
    best = xp.argmin(xp.stack(costs))
    for number, leaders in enumerate(choices):
        if is_traced(best) or best == number:
            (third,) = sparse.keys() - leaders.keys()
            for count, items_at in _led_by(leaders, rank):
                yield jnp.where(best == number, count, 0), functools.partial(completed, third, items_at)


def _lines_along(axis: str, name: str, x: Operand) -> tuple[IndexArray, ...]:
    return (x if name[0] == axis else x.T).csr


def _most_pairs(leaders: dict[str, Operand]) -> IndexArray:
    """About how many pairs of blocks meet in two matrices, at the most over the batch."""
    (shared,) = set.intersection(*map(set, leaders))
    starts = [_lines_along(shared, name, x)[0] for name, x in leaders.items()]
    xp = block_csr.namespace(starts)
    left, right = xp.broadcast_arrays(*(xp.diff(table).astype(np.float32) for table in starts))
    return (left * right).sum(-1).max()


def _led_by(leaders: dict[str, Operand], rank: int) -> Iterator[Listing]:
    (name, first), *others = leaders.items()
    capacity = first.pattern.capacity
    coordinates = dict(zip(name, (padding.with_rank(table, rank + 1) for table in first.coordinates), strict=True))

    def blocks_at(slots: jax.Array) -> Items:
        items = {axis: block_csr.take(table, slots) for axis, table in coordinates.items()}
        return items | {name: jnp.where(items[name[0]] >= 0, slots, -1)}

    if not others:
        yield jnp.minimum(jnp.max(first.pattern.nnz), capacity), blocks_at
        return

    other_name, other = others[0]
    (shared,), (free,) = set(name) & set(other_name), set(other_name) - set(name)
    starts, positions, *order = _lines_along(shared, other_name, other)
    longest = min(other.pattern.capacity, max(other.pattern.grid))

    def pairs(offset: int, lines: jax.Array) -> Listing:
        begin, end = block_csr.take(starts, lines), block_csr.take(starts, lines + 1)
        counts = jnp.where(lines >= 0, jnp.clip(end - begin, 0, longest), 0)
        ends = jnp.cumsum(counts, axis=-1, dtype=jnp.int32)

        def pairs_at(numbers: jax.Array) -> Items:
            owner = block_csr.count_below(ends, numbers + 1)
            place = numbers - block_csr.take(ends - counts, owner) + block_csr.take(begin, owner)
            place = jnp.where(numbers < ends[..., -1:], place, -1)
            slots = block_csr.take(order[0], place) if order else place
            return blocks_at(offset + owner) | {free: block_csr.take(positions, place), other_name: slots}

        return ends.max(), pairs_at

    run = MAX_EXTENT // max(longest, 1)  # so that the number of a pair fits int32
    for offset in range(0, capacity, run):
        yield pairs(offset, coordinates[shared][..., offset : offset + run])
