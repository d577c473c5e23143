"""Reach: the range of tiles in each line that a term's bounds, flags and ids leave."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Pair
from jbs.masks.rule import Term
from jbs.sparse.block_csr import IndexArray, take

# Each multiplies ids for one hash table. The first keeps consecutive ids apart, and the rest are odd and arbitrary.
_HASHES = np.array([[1], [0x9E3779B1], [0x85EBCA6B], [0xC2B2AE35]], np.uint32)


@dataclasses.dataclass
class Reach:
    """What a term's conditions, other than its layouts and bitmaps, leave of each line."""

    some: tuple[IndexArray, IndexArray]  # the range of tiles outside which it holds nowhere
    whole: tuple[IndexArray, IndexArray]  # a range within that, in which it holds everywhere
    flagged: IndexArray | None  # [..., tiles]: which tiles have a flagged column


def in_groups(values: IndexArray, size: int, axis: int = -1) -> IndexArray:
    """Splits an axis into groups of `size`. The last group repeats its last entry."""
    xp, axis = jnp if isinstance(values, jax.Array) else np, axis % values.ndim
    edges = [(0, -length % size if number == axis else 0) for number, length in enumerate(values.shape)]
    padded = xp.pad(values, edges, mode="edge")
    return padded.reshape((*padded.shape[:axis], padded.shape[axis] // size, size, *padded.shape[axis + 1 :]))


def reach_of(xp: Any, term: Term, shape: Pair, tile: Pair) -> Reach:
    """Finds each row's first and last column, and whether it sees all between. Then sums that up by line."""
    low, high, row_end, column_end = (x[..., 0] if isinstance(x, jax.Array) and x.ndim else x for x in term.bounds)
    rows = xp.arange(shape[0], dtype=np.int32)
    first = 0 * rows if low is None else xp.maximum(rows + low, 0)
    end = 0 * rows + shape[1] if high is None else xp.minimum(rows + high + 1, shape[1])
    end = end if column_end is None else xp.minimum(end, column_end)
    end = end if row_end is None else xp.where(rows < row_end, end, 0)
    end = end if term.row_flags is None else xp.where(term.row_flags[..., 0], end, 0)
    runs, flagged = [_id_runs(a[..., 0], b[..., 0, :]) for a, b in term.ids], None
    is_solid: IndexArray = True
    if term.column_flags is not None:
        flags = term.column_flags[..., 0, :]
        runs.append(_flag_run(flags))
        flagged = in_groups(flags, tile[1]).any(-1)
    for run_first, run_end, is_one_run in runs:
        first, end, is_solid = xp.maximum(first, run_first), xp.minimum(end, run_end), is_solid & is_one_run

    def by_line(values: IndexArray, reduce: Any) -> IndexArray:
        return reduce(in_groups(values, tile[0]), axis=-1)

    is_alive, width = first < end, tile[1]
    stop = -(-by_line(xp.where(is_alive, end, 0), xp.max) // width)
    start = xp.minimum(by_line(xp.where(is_alive, first, shape[1]), xp.min) // width, stop)
    whole_start = xp.clip(-(-by_line(first, xp.max) // width), start, stop)
    whole_stop = xp.clip(by_line(xp.where(is_alive & is_solid, end, 0), xp.min) // width, whole_start, stop)
    return Reach((start, stop), (whole_start, whole_stop), flagged)


def _flag_run(flags: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The range of columns that holds the flagged ones, and whether it holds no other."""
    size = flags.shape[-1]
    columns = jnp.arange(size, dtype=jnp.int32)
    first = jnp.where(flags, columns, size).min(-1, keepdims=True)
    end = jnp.where(flags, columns + 1, 0).max(-1, keepdims=True)
    return first, end, flags.sum(-1, keepdims=True, dtype=jnp.int32) == end - first


def _id_runs(row_ids: jax.Array, column_ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each row, a range of columns that holds those with its id, and whether it holds no other.

    The ends of each run of equal ids go into hash tables, which takes linear time and no sort. Two ids in
    one bucket only widen each other's range, and the narrowest range among the tables counts.
    """
    size = column_ids.shape[-1]
    buckets, columns = size | 1, jnp.arange(size, dtype=jnp.int32)

    def hashed(ids: jax.Array, is_wanted: jax.Array) -> jax.Array:
        places = (ids.astype(jnp.uint32) * _HASHES % np.uint32(buckets)).astype(jnp.int32)
        return jnp.where(is_wanted & (ids >= 0), places, buckets)

    @functools.partial(jnp.vectorize, signature="(s)->(h,f,b)")
    def summary(ids: jax.Array) -> jax.Array:
        is_first = (columns == 0) | (ids != jnp.roll(ids, 1))
        is_last = (columns == size - 1) | (ids != jnp.roll(ids, -1))
        facts = jnp.stack([jnp.where(is_first, size - columns, 0), jnp.where(is_first, columns, 0), columns + 1])
        blank = jnp.zeros((3, buckets), jnp.int32)
        return jax.vmap(lambda places: blank.at[:, places].max(facts, mode="drop"))(hashed(ids, is_first | is_last))

    found = take(summary(column_ids), hashed(row_ids[..., None, :], jnp.array(True))[..., None, :]).min(-3)
    first, last_run, end = size - found[..., 0, :], found[..., 1, :], found[..., 2, :]
    return first, end, (first == last_run) & (take(column_ids, first) == row_ids)
