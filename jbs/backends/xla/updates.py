"""Sums entries by row in plain JAX, table by table, and changes those rows alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.backends.entries import Entries, stepped
from jbs.backends.random_bits import rounded_stochastically
from jbs.backends.xla import segments
from jbs.backends.xla.embedding import Arrays, rows_at


def dense_sums(entries: Entries, dtype: Any) -> Arrays:
    """The gradient of each table."""

    def take(gradient: jax.Array, matrix: jax.Array, rows: jax.Array, sums: jax.Array) -> jax.Array:
        return gradient.at[matrix, rows].set(sums.astype(dtype), mode="drop")

    shapes = list(zip(entries.catalog.heights, entries.catalog.widths, strict=True))
    results = _change(entries, [jnp.zeros((entries.matrices, *shape), dtype) for shape in shapes], take)
    return tuple(x.reshape((*entries.batch, *shape)) for x, shape in zip(results, shapes, strict=True))


def sparse_sums(entries: Entries, capacity: int) -> jax.Array:
    """float32 `[..., capacity, width]`: the gradient of each row in `entries.touched`, with zeros in the rest."""
    catalog, starts = entries.catalog, entries.part_starts()
    runs = jnp.cumsum(jnp.diff(entries.keys, prepend=entries.keys[0]) != 0, dtype=jnp.int32)

    def take(values: jax.Array, matrix: jax.Array, places: jax.Array, is_last: jax.Array, sums: jax.Array) -> jax.Array:
        slots = jnp.where(is_last, runs[places] - runs[starts[matrix * len(catalog.heights)]], capacity)
        return values.at[matrix, slots, : sums.shape[1]].set(sums, mode="drop")

    values = jnp.zeros((entries.matrices, capacity, catalog.width), jnp.float32)
    for table in range(len(catalog.heights)):
        values = _sum_table(entries, starts, table, take, values)
    return values.reshape((*entries.batch, capacity, catalog.width))


def step(entries: Entries, tables: Arrays, states: Arrays, rates: jax.Array) -> tuple[Arrays, Arrays]:
    """The tables after a step of SGD or, with states, of row-wise Adagrad. All have the entries' batch shape."""

    def flat(x: jax.Array) -> jax.Array:
        return x.reshape((entries.matrices, *x.shape[len(entries.batch) :]))

    def take(pair: Any, matrix: jax.Array, rows: jax.Array, sums: jax.Array) -> Any:
        table, state = jax.tree.map(lambda x: x.at[matrix, rows].get(mode="clip"), pair)
        new, state = stepped(table, state, sums, flat(rates)[matrix])
        if table.dtype != jnp.float32:
            new = rounded_stochastically(new, table.dtype, flat(rates)[matrix, 2], rows)
        return jax.tree.map(lambda x, values: x.at[matrix, rows].set(values, mode="drop"), pair, (new, state))

    pairs = list(zip(tables, states or [None] * len(tables), strict=True))
    changed = _change(entries, jax.tree.map(flat, pairs), take)
    new_tables, new_states = zip(*jax.tree.map(lambda x, old: x.reshape(old.shape), changed, pairs), strict=True)
    return new_tables, new_states if states else ()


def _change(entries: Entries, targets: list[Any], take: Callable[..., Any]) -> list[Any]:
    """Each table's target after `take(target, matrix, rows, sums)` for every chunk. Rows past the end mean nothing."""
    catalog, starts = entries.catalog, entries.part_starts()

    def by_row(
        table: int, target: Any, matrix: jax.Array, places: jax.Array, is_last: jax.Array, sums: jax.Array
    ) -> Any:
        rows = entries.keys[places] - matrix * catalog.rows - catalog.first_rows[table]
        return take(target, matrix, jnp.where(is_last, rows, catalog.heights[table]), sums)

    return [_sum_table(entries, starts, n, functools.partial(by_row, n), target) for n, target in enumerate(targets)]


def _sum_table(entries: Entries, starts: jax.Array, table: int, take: Callable[..., Any], target: Any) -> Any:
    catalog, width = entries.catalog, entries.catalog.widths[table]
    units, unit = entries.values.shape
    if not catalog.usable[table] or width > units * unit:  # No bag reads a table that is wider than the result.
        return target
    size = segments.chunk_size(len(entries.keys), len(starts) - 1, width)

    def terms(places: jax.Array) -> jax.Array:
        span = width if width < unit else -(-width // unit) * unit
        rows = rows_at(entries.values, entries.sources[places], span)[:, :width]
        return rows if entries.scales is None else jnp.where(rows == 0, 0, rows * entries.scales[places, None])

    def one(matrix: jax.Array, target: Any) -> Any:
        part = matrix * len(catalog.heights) + table
        start, stop = starts[part], starts[part + 1]
        return segments.sum_runs(
            entries.keys, start, stop, size, terms, lambda x, *sums: take(x, matrix, *sums), target
        )

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(entries.matrices), one, target)
