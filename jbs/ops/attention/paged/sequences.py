"""`Sequences`: which rows of a packed batch belong to which sequence, and which sequences are described wrongly.

A wrong concrete value raises an error. A wrong traced one marks its sequence as bad, and leaves the others as they are.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks, sharding, staging
from jbs.expressions.binding import MAX_POSITION
from jbs.masks.intervals import FARTHEST, Interval
from jbs.masks.mask import integers, saturated

# Up to this many pairs, comparing them all takes one launch, where a scan or a scatter would take several.
_ALL_PAIRS = 2**20


class Pool(NamedTuple):
    num_pages: int
    page_size: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sequences:
    """Every row lies in one segment. The segments are the sequences and, if there are `q_starts`, then the padding."""

    bounds: jax.Array | None  # [segments + 1]: the rows at which they start, from 0 to `tokens`. None is one row each.
    is_bad: jax.Array  # [segments]
    segments: jax.Array  # [tokens]: each row's segment
    positions: jax.Array  # [tokens]: each row's position in its sequence, or 0 if it has none
    lengths: jax.Array  # [tokens]: the length of each row's sequence, or 0 if that is padding, idle or bad


def checked_table(page_table: Any, pool: Pool) -> jax.Array:
    if isinstance(page_table, np.ndarray) and page_table.dtype.kind in "iu":  # An unused entry may hold any number.
        page_table = page_table.astype(np.int64).clip(-(2**31), 2**31 - 1).astype(np.int32)
    table = _int32("page_table", page_table)
    if table.ndim != 2:
        raise ValueError(f"page_table must be [sequences, most pages], got shape {table.shape}")
    checks.count("the most pages of page_table times the page size", table.shape[1] * pool.page_size, MAX_POSITION)
    checks.count("the number of entries in page_table", table.size)
    return table


def checked_sequences(tokens: int, table: jax.Array, pool: Pool, kv_lengths: Any, q_starts: Any) -> Sequences:
    count, capacity = table.shape[0], table.shape[1] * pool.page_size
    lengths, starts = _int32("kv_lengths", kv_lengths), None if q_starts is None else _int32("q_starts", q_starts)
    if lengths.shape != (count,):
        raise ValueError(f"kv_lengths must be [{count}], one for each row of page_table, got shape {lengths.shape}")
    if starts is None and tokens != count:
        raise ValueError(f"without q_starts, each of the {count} sequences has one new token, but there are {tokens}")
    if starts is not None and starts.shape != (count + 1,):
        raise ValueError(
            f"q_starts must be [{count + 1}], each sequence's first row and then the end, got shape {starts.shape}"
        )
    least = np.zeros(count, np.int32)
    if starts is not None and not checks.is_traced(starts):
        _check_starts(np.asarray(starts), tokens)
        least = np.diff(np.asarray(starts))
    if not checks.is_traced(lengths):
        _check_lengths(np.asarray(lengths), least, capacity)
    with staging.beside(lengths, starts):
        return _one_row_each(lengths, capacity) if starts is None else _packed(lengths, starts, tokens, capacity)


def with_pages_checked(sequences: Sequences, used: Sequence[Interval], table: jax.Array, pool: Pool) -> Sequences:
    """Also marks each sequence that uses an entry of the table which lies outside the pool.

    For each of the intervals, a sequence uses the pages from the first key that its rows see to the last.
    """
    with staging.beside(sequences, used, table):
        is_wrong = _wrong_entries(sequences, used, table, pool)
        if not checks.is_traced(is_wrong) and is_wrong.any():
            sequence, entry = np.argwhere(np.asarray(is_wrong))[0]
            raise ValueError(
                f"page_table[{sequence}, {entry}] is {np.asarray(table)[sequence, entry]}, but that entry is in use, "
                f"and the pool has {pool.num_pages} pages"
            )
        has_wrong = jnp.pad(is_wrong.any(1), (0, sequences.is_bad.size - table.shape[0]))
        return dataclasses.replace(sequences, is_bad=sequences.is_bad | has_wrong)


class Destinations(NamedTuple):
    """Where each new token goes. Each field is [tokens]."""

    pages: jax.Array  # past the pool for a row that is not written
    slots: jax.Array
    is_shared: jax.Array  # whether another new token goes there too


def checked_destinations(sequences: Sequences, table: jax.Array, pool: Pool) -> Destinations:
    with staging.beside(sequences, table):
        entries, slots = jnp.divmod(sequences.positions, pool.page_size)
        is_written = (sequences.lengths > 0) & ~sequences.is_bad[sequences.segments]
        pages = jnp.where(is_written, table[sequences.segments, entries], pool.num_pages)
        # Without the barriers, XLA would repeat all the checks for every channel that it writes.
        pages, slots = jax.lax.optimization_barrier((pages, slots))
        places = pages * pool.page_size + slots
        is_shared = jax.lax.optimization_barrier(_is_repeated(places) & (pages < pool.num_pages))
    if not checks.is_traced(is_shared) and np.asarray(is_shared).any():
        raise _shared_slot_error(pool, *map(np.asarray, (is_shared, places, sequences.segments, entries)))
    return Destinations(pages, slots, is_shared)


def _shared_slot_error(
    pool: Pool, is_shared: np.ndarray, places: np.ndarray, segments: np.ndarray, entries: np.ndarray
) -> ValueError:
    first, second = np.flatnonzero(places == places[is_shared.argmax()])[:2]
    page, slot = divmod(places[first], pool.page_size)
    return ValueError(
        f"rows {first} and {second} of new would both go to slot {slot} of page {page}, through "
        f"page_table[{segments[first]}, {entries[first]}] and page_table[{segments[second]}, {entries[second]}]: "
        "give each its own copy of that page"
    )


def _is_repeated(values: jax.Array) -> jax.Array:
    if values.size**2 <= _ALL_PAIRS:
        return (values[:, None] == values[None]).sum(1, dtype=jnp.int32) > 1
    ordered, order = jax.lax.sort_key_val(values, jnp.arange(values.size, dtype=jnp.int32))
    is_equal = jnp.pad(ordered[1:] == ordered[:-1], 1)
    return jnp.zeros(values.size, bool).at[order].set(is_equal[1:] | is_equal[:-1], unique_indices=True)


def _int32(name: str, value: Any) -> jax.Array:
    array = integers(name, value)
    with staging.beside(array):
        return sharding.gathered(array if array.dtype == jnp.int32 else saturated(array, 2**31 - 1))


def _check_starts(starts: np.ndarray, tokens: int) -> None:
    if starts[0] != 0:
        raise ValueError(f"q_starts[0] must be 0, got {starts[0]}")
    for index in np.flatnonzero((starts[1:] < starts[:-1]) | (starts[1:] > tokens))[:1] + 1:
        raise ValueError(
            f"q_starts[{index}] must be from {starts[index - 1]}, the entry before it, to {tokens}, the number of "
            f"rows, got {starts[index]}"
        )


def _check_lengths(lengths: np.ndarray, least: np.ndarray, capacity: int) -> None:
    for index in np.flatnonzero((lengths < least) | (lengths > capacity))[:1]:
        raise ValueError(
            f"kv_lengths[{index}] must count the sequence's new tokens and fit its row of page_table, so it must be "
            f"from {least[index]} to {capacity}, got {lengths[index]}"
        )


@functools.partial(jax.jit, static_argnums=1)
def _one_row_each(lengths: jax.Array, capacity: int) -> Sequences:
    is_bad = (lengths < 0) | (lengths > capacity)
    lengths = jnp.where(is_bad, 0, lengths)
    return Sequences(None, is_bad, jnp.arange(lengths.size, dtype=jnp.int32), jnp.maximum(lengths - 1, 0), lengths)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _packed(lengths: jax.Array, starts: jax.Array, tokens: int, capacity: int) -> Sequences:
    """A start is sound if it is in range, and in order with all the others that are. Of two that clash, neither is."""
    starts = jnp.pad(starts, (0, 1), constant_values=tokens)
    is_inside = (starts >= 0) & (starts <= jnp.where(np.arange(starts.size) == 0, 0, tokens).astype(jnp.int32))
    bounds = _running_max(jnp.where(is_inside, starts, 0))
    is_sound = (starts == bounds) & (starts == -_running_max(jnp.where(is_inside, -starts, -tokens), reverse=True))
    is_bad = jnp.pad((lengths < jnp.diff(bounds)[:-1]) | (lengths > capacity), (0, 1))
    is_bad |= ~(is_sound[:-1] & is_sound[1:])
    lengths = jnp.where(is_bad, 0, jnp.pad(lengths, (0, 1)))
    rows = jnp.arange(tokens, dtype=jnp.int32)
    segments = jnp.searchsorted(bounds[1:-1], rows, side="right", method="scan_unrolled").astype(jnp.int32)
    positions = jnp.maximum(rows + (lengths - bounds[1:])[segments], 0)
    return Sequences(bounds, is_bad, segments, positions, lengths[segments])


@functools.partial(jax.jit, static_argnums=3)
def _wrong_entries(sequences: Sequences, used: Sequence[Interval], table: jax.Array, pool: Pool) -> jax.Array:
    firsts = jnp.arange(table.shape[1], dtype=jnp.int32)[None] * pool.page_size
    is_used = jnp.zeros(table.shape, bool)
    for interval in used:
        start, stop = interval.start.reshape(-1, 1), interval.stop.reshape(-1, 1)
        ends = jnp.where(start < stop, jnp.concatenate([start, -stop], 1), FARTHEST)
        if sequences.bounds is not None:
            ends = _segment_min(ends, sequences.segments, table.shape[0])
        is_used |= (ends[:, :1] < firsts + pool.page_size) & (ends[:, 1:] < -firsts)
    return is_used & ((table < 0) | (table >= pool.num_pages))


def _running_max(values: jax.Array, *, reverse: bool = False) -> jax.Array:
    if values.size**2 > _ALL_PAIRS:
        return jax.lax.cummax(values, reverse=reverse)
    is_counted = jnp.tri(values.size, dtype=bool)
    return jnp.where(is_counted if reverse else is_counted.T, values[:, None], -(2**31)).max(0)


def _segment_min(values: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    if count * len(values) > _ALL_PAIRS:
        return jax.ops.segment_min(values, segments, count)
    is_own = segments[None] == jnp.arange(count, dtype=jnp.int32)[:, None]
    return jnp.stack([jnp.where(is_own, column[None], FARTHEST).min(1, initial=FARTHEST) for column in values.T], 1)
