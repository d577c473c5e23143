"""`Reach`: the range of tiles in each tile row that a mask term's bounds, flags and segment ids allow."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Pair
from jbs.masks.intervals import in_groups
from jbs.masks.rule import Term
from jbs.sparse.block_csr import IndexArray, take

# Each multiplies ids for one hash table. The first keeps consecutive ids apart, and the rest are odd and arbitrary.
HASHES = np.array([[1], [0x9E3779B1], [0x85EBCA6B], [0xC2B2AE35]], np.uint32)


@dataclasses.dataclass
class Reach:
    """The tiles that a term allows in each tile row, before any test of single tiles. Ranges are (start, stop)."""

    touched: tuple[IndexArray, IndexArray]  # outside this range of tiles, the term holds nowhere
    # inside this part of that range, it holds everywhere, so no masking is needed
    covered: tuple[IndexArray, IndexArray]
    flagged: IndexArray | None  # [..., tiles]: which tiles have a flagged column


def reach_of(xp: Any, term: Term, shape: Pair, tile: Pair) -> Reach:
    """Finds each row's first and last column and whether it sees all between, then reduces over each tile row.

    `xp` is NumPy or `jax.numpy`.
    """
    low, high, row_end, column_end = (x[..., 0] if isinstance(x, jax.Array) and x.ndim else x for x in term.bounds)
    rows = xp.arange(shape[0], dtype=np.int32)
    first = 0 * rows if low is None else xp.maximum(rows + low, 0)
    end = 0 * rows + shape[1] if high is None else xp.minimum(rows + high + 1, shape[1])
    end = end if column_end is None else xp.minimum(end, column_end)
    end = end if row_end is None else xp.where(rows < row_end, end, 0)
    end = end if term.row_flags is None else xp.where(term.row_flags[..., 0], end, 0)
    if term.interval is not None and term.interval.is_of_columns:
        first, end = xp.maximum(first, term.interval.start[..., 0]), xp.minimum(end, term.interval.stop[..., 0])
    runs, flagged = [_id_runs(a[..., 0], b[..., 0, :]) for a, b in term.ids], None
    is_contiguous: IndexArray = True
    if term.column_flags is not None:
        flags = term.column_flags[..., 0, :]
        runs.append(_flag_run(flags))
        flagged = in_groups(flags, tile[1]).any(-1)
    for run_first, run_end, is_one_run in runs:
        first, end, is_contiguous = xp.maximum(first, run_first), xp.minimum(end, run_end), is_contiguous & is_one_run

    def by_tile_row(values: IndexArray, reduce: Any) -> IndexArray:
        return reduce(in_groups(values, tile[0]), axis=-1)

    sees_any, width = first < end, tile[1]
    stop = -(-by_tile_row(xp.where(sees_any, end, 0), xp.max) // width)
    start = xp.minimum(by_tile_row(xp.where(sees_any, first, shape[1]), xp.min) // width, stop)
    covered_start = -(-by_tile_row(first, xp.max) // width)
    covered_stop = by_tile_row(xp.where(sees_any & is_contiguous, end, 0), xp.min) // width
    if term.interval is not None and not (term.interval.is_of_columns or term.interval.is_listed(shape, tile)):
        touched, covered = term.interval.reach(shape, tile)
        stop = xp.minimum(stop, touched[1])
        start = xp.minimum(xp.maximum(start, touched[0]), stop)
        covered_start, covered_stop = xp.maximum(covered_start, covered[0]), xp.minimum(covered_stop, covered[1])
    covered_start = xp.clip(covered_start, start, stop)
    return Reach((start, stop), (covered_start, xp.clip(covered_stop, covered_start, stop)), flagged)


def _flag_run(flags: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The smallest range of columns that contains all the flagged ones, and whether it contains only those."""
    size = flags.shape[-1]
    columns = jnp.arange(size, dtype=jnp.int32)
    first = jnp.where(flags, columns, size).min(-1, keepdims=True)
    end = jnp.where(flags, columns + 1, 0).max(-1, keepdims=True)
    return first, end, flags.sum(-1, keepdims=True, dtype=jnp.int32) == end - first


@jax.jit
def _id_runs(row_ids: jax.Array, column_ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each row, a range that contains all the columns with its id, and whether it contains only those.

    The ends of each run of equal ids go into hash tables, which takes linear time and needs no sort. A collision only
    widens the ranges of the two ids, and each row takes the narrowest range that any of the tables gives.
    """
    size = column_ids.shape[-1]
    buckets, columns = size | 1, jnp.arange(size, dtype=jnp.int32)

    def hashed(ids: jax.Array, is_wanted: jax.Array) -> jax.Array:
        bucket_indices = (ids.astype(jnp.uint32) * HASHES % np.uint32(buckets)).astype(jnp.int32)
        return jnp.where(is_wanted & (ids >= 0), bucket_indices, buckets)

    @functools.partial(jnp.vectorize, signature="(s)->(h,f,b)")
    def hash_tables(ids: jax.Array) -> jax.Array:
        is_first = (columns == 0) | (ids != jnp.roll(ids, 1))
        is_last = (columns == size - 1) | (ids != jnp.roll(ids, -1))
        # A bucket keeps three maxima: `size` minus its first column, the start of its last run, and its end.
        run_ends = jnp.stack([jnp.where(is_first, size - columns, 0), jnp.where(is_first, columns, 0), columns + 1])
        empty_table = jnp.zeros((3, buckets), jnp.int32)
        return jax.vmap(lambda bucket_indices: empty_table.at[:, bucket_indices].max(run_ends, mode="drop"))(
            hashed(ids, is_first | is_last)
        )

    found = take(hash_tables(column_ids), hashed(row_ids[..., None, :], jnp.array(True))[..., None, :]).min(-3)
    first, last_run, end = size - found[..., 0, :], found[..., 1, :], found[..., 2, :]
    return first, end, (first == last_run) & (take(column_ids, first) == row_ids)
