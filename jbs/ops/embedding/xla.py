"""Pooled lookups and their gradients in plain JAX, as one segment sum for each width of table."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape
from jbs.ops.common.random_bits import rounded_stochastically
from jbs.ops.embedding import xla_tables
from jbs.ops.embedding.problem import Arrays, BagMembership, Bags, Plan, batch_indices
from jbs.ops.embedding.sorted_entries import SortedEntries, optimizer_change
from jbs.ops.embedding.xla_segment_sum import Chunk, Ranges, chunk_size, for_each_chunk, segment_sum
from jbs.ops.quantize.xla import dequantize


def pooled_lookup(plan: Plan, tables: Arrays, bags: Bags, dtype: Any) -> jax.Array:

    def one(request: _Request) -> jax.Array:
        return functools.reduce(request.pool, request.features, jnp.zeros((plan.units, plan.unit), dtype))

    return _for_each_request(one, plan, tables, bags, jnp.zeros((0, 0)))


def weight_gradient(plan: Plan, tables: Arrays, bags: Bags, cotangent: jax.Array) -> jax.Array:

    def one(request: _Request) -> jax.Array:
        return functools.reduce(
            request.weight_gradients, request.features, jnp.zeros(request.bags.indices.shape, jnp.float32)
        )

    return _for_each_request(one, plan, tables, bags, cotangent)


def rows_at(values: jax.Array, sources: jax.Array, width: int) -> jax.Array:
    """Gathers float32 rows of `width` elements from `[units, unit]` values. Each begins at a unit in `sources`."""
    sizes = -(-width // values.shape[1]), min(width, values.shape[1])
    rows = jax.vmap(lambda source: jax.lax.dynamic_slice(values, (source, jnp.int32(0)), sizes))(sources)
    return rows.reshape(-1, width).astype(jnp.float32)


def _for_each_request(
    fn: Callable[["_Request"], jax.Array], plan: Plan, tables: Arrays, bags: Bags, cotangent: jax.Array
) -> jax.Array:
    """Applies `fn` to each request of the broadcast batch in turn, and stacks the results."""
    batch = bags.batch(tables[0].shape[:-2], cotangent.shape[:-2])

    def flat_indices(shape: Shape) -> jax.Array:
        return jnp.broadcast_to(batch_indices(shape), (*batch, 1)).ravel()

    def flat(x: jax.Array, rank: int) -> jax.Array:
        return x.reshape((math.prod(x.shape[:-rank]), *x.shape[-rank:]))

    def one(positions: Any) -> jax.Array:
        batch_index, cotangent_position, bag_positions = positions
        request_bags = jax.tree.map(lambda x, position: flat(x, 1)[position], bags, bag_positions)
        return fn(
            _Request(
                plan,
                tuple(flat(x, 2) for x in tables),
                batch_index,
                request_bags,
                flat(cotangent, 2)[cotangent_position],
            )
        )

    positions = flat_indices(tables[0].shape[:-2]), flat_indices(cotangent.shape[:-2])
    results = jax.lax.map(one, (*positions, jax.tree.map(lambda x: flat_indices(x.shape[:-1]), bags)))
    return results.reshape((*batch, *results.shape[1:]))


class _Request:
    """One request of a batch. It reads the tables of the batch element `batch_index`."""

    def __init__(self, plan: Plan, tables: Arrays, batch_index: jax.Array, bags: Bags, cotangent: jax.Array) -> None:
        self.plan, self.tables, self.batch_index, self.bags, self.cotangent = plan, tables, batch_index, bags, cotangent
        self.membership = BagMembership.of(plan, bags)
        heights, widths = plan.catalog.effective_heights, plan.catalog.widths
        groups = xla_tables.by_width(widths[x.table] if x.bags and heights[x.table] else 0 for x in plan.features)
        # For each width, the features that have work to do, as the rows of an array whose columns are their fields.
        self.features = {
            width: np.array([plan.features[index] for index in members], np.int32) for width, members in groups.items()
        }

    def pool(self, result: jax.Array, width: int) -> jax.Array:
        """Returns `result` with the pooled rows of the features of that width written into it."""

        def load_rows(chunk: Chunk) -> jax.Array:
            rows, weights = self._rows(width, chunk), self.bags.weights
            rows = rows if weights is None else rows * weights[chunk.positions, None].astype(jnp.float32)
            return jnp.where(self.membership.is_valid[chunk.positions, None], rows, 0)

        def store(result: jax.Array, chunk: Chunk, is_last: jax.Array, sums: jax.Array) -> jax.Array:
            units = jnp.where(is_last, self._first_units(width, chunk), -1)[:, None]
            values = self._divide_if_mean(sums, chunk).astype(result.dtype).reshape(len(sums), -1, self.plan.unit)
            numbers = jax.lax.ScatterDimensionNumbers((1, 2), (), (0,))
            return jax.lax.scatter(result, units, values, numbers, mode="drop")

        return segment_sum(self.membership.bag, self._ranges(width), width, load_rows, store, result)

    def weight_gradients(self, result: jax.Array, width: int) -> jax.Array:
        """Returns `result` with the weights' gradients for the features of that width written into it."""

        def step(chunk: Chunk, result: jax.Array) -> jax.Array:
            cotangents = rows_at(self.cotangent, self._first_units(width, chunk), width)
            products = (self._rows(width, chunk) * cotangents).sum(1, keepdims=True)
            is_used = chunk.is_inside & self.membership.is_valid[chunk.positions]
            targets = jnp.where(is_used, chunk.positions, len(result))
            return result.at[targets].set(self._divide_if_mean(products, chunk)[:, 0], mode="drop")

        return for_each_chunk(self._ranges(width), step, result)

    def _ranges(self, width: int) -> Ranges:
        """The positions of each feature's indices."""
        _, first_bags, bags, _, _ = self.features[width].T
        size = chunk_size(len(self.bags.indices), len(self.plan.features), width)
        return Ranges(self.bags.offsets[first_bags], self.bags.offsets[first_bags + bags], size)

    def _first_units(self, width: int, chunk: Chunk) -> jax.Array:
        """Where in the result each position's bag begins."""
        _, first_bag, _, start, stride = jnp.asarray(self.features[width])[chunk.range]
        return start + (self.membership.bag[chunk.positions] - first_bag) * stride

    def _rows(self, width: int, chunk: Chunk) -> jax.Array:
        tables, of_feature = np.unique(self.features[width][:, 0], return_inverse=True)
        indices = xla_tables.row_indices(self.batch_index, self.bags.indices[chunk.positions])
        which = jnp.asarray(of_feature, jnp.int32)[chunk.range]
        rows = xla_tables.read_one([self.tables[table] for table in tables], which, indices)
        group_size = self.plan.catalog.group_size
        return dequantize(rows, group_size, width, jnp.float32) if group_size else rows.astype(jnp.float32)

    def _divide_if_mean(self, rows: jax.Array, chunk: Chunk) -> jax.Array:
        return rows if self.membership.divisor is None else rows / self.membership.divisor[chunk.positions, None]


def dense_gradient(entries: SortedEntries, dtype: Any) -> Arrays:

    def store(gradients: list[jax.Array], which: jax.Array, indices: jax.Array, sums: jax.Array) -> list[jax.Array]:
        return xla_tables.update_one(xla_tables.scatter, gradients, which, indices, sums.astype(dtype))

    shapes = list(zip(entries.catalog.heights, entries.catalog.widths, strict=True))
    results = _update_tables(entries, [jnp.zeros((entries.batch_count, *shape), dtype) for shape in shapes], store)
    return tuple(x.reshape((*entries.batch, *shape)) for x, shape in zip(results, shapes, strict=True))


def sparse_gradient(entries: SortedEntries, capacity: int) -> jax.Array:
    catalog, starts = entries.catalog, entries.table_starts()
    segment_ids = jnp.cumsum(jnp.diff(entries.keys, prepend=entries.keys[0]) != 0, dtype=jnp.int32)

    def store(
        values: jax.Array, batch_index: jax.Array, _: jax.Array, positions: jax.Array, is_last: Any, sums: jax.Array
    ) -> jax.Array:
        slots = jnp.where(
            is_last, segment_ids[positions] - segment_ids[starts[batch_index * len(catalog.heights)]], capacity
        )
        return values.at[batch_index, slots, : sums.shape[1]].set(sums, mode="drop")

    values = jnp.zeros((entries.batch_count, capacity, catalog.width), jnp.float32)
    for tables in _tables_by_width(entries):
        values = _sum_tables(entries, starts, tables, store, values)
    return values.reshape((*entries.batch, capacity, catalog.width))


def step(entries: SortedEntries, tables: Arrays, states: Arrays, rates: jax.Array) -> tuple[Arrays, Arrays]:

    def flat(x: jax.Array) -> jax.Array:
        return jax.lax.reshape(x, (entries.batch_count, *x.shape[len(entries.batch) :]))

    def write(pair: Any, indices: jax.Array, rows: jax.Array, state: jax.Array | None) -> Any:
        table = xla_tables.scatter(pair[0], indices, rows, adds=adds)
        return table, None if state is None else xla_tables.scatter(pair[1], indices, state)

    def store(pairs: list[Any], which: jax.Array, indices: jax.Array, sums: jax.Array) -> list[Any]:
        own_rates = flat(rates)[indices[0, 0]]
        state = xla_tables.read_scalars([state for _, state in pairs], which, indices) if states else None
        rows, state = optimizer_change(state, sums, own_rates)
        if not adds:
            old = xla_tables.read_one([table for table, _ in pairs], which, indices)
            rows = rounded_stochastically(old.astype(jnp.float32) + rows, old.dtype, own_rates[2], indices[:, 1])
        return xla_tables.update_one(write, pairs, which, indices, rows, state)

    # Adding to a float32 table spares a gather, which would be one more kernel to compile for each table.
    adds = tables[0].dtype == jnp.float32
    pairs = list(zip(tables, states or [None] * len(tables), strict=True))
    changed = _update_tables(entries, jax.tree.map(flat, pairs), store)
    restored = jax.tree.map(lambda x, old: jax.lax.reshape(x, old.shape), changed, pairs)
    new_tables, new_states = zip(*restored, strict=True)
    return new_tables, new_states if states else ()


def _tables_by_width(entries: SortedEntries) -> list[list[int]]:
    """Groups the tables that can have entries. No bag reads a table that is wider than the result."""
    shapes = zip(entries.catalog.heights, entries.catalog.widths, strict=True)
    widths = (width if height and width <= entries.values.size else 0 for height, width in shapes)
    return list(xla_tables.by_width(widths).values())


def _update_tables(entries: SortedEntries, targets: list[Any], store: Callable[..., Any]) -> list[Any]:
    """Updates each table's target by calling `store(group, which, indices, sums)` on every chunk of its entries.

    `group` has the targets of one width, and the chunk is for `group[which]`. The indices are those of `xla_tables`.
    Where `sums` does not hold a finished segment's sum, the row is -1.
    """
    catalog, starts, results = entries.catalog, entries.table_starts(), dict(enumerate(targets))

    def by_row(
        tables: list[int], group: Any, batch_index: jax.Array, which: jax.Array, positions: Any, is_last: Any, sums: Any
    ) -> list[Any]:
        first_row = jnp.array([catalog.first_rows[table] for table in tables], jnp.int32)[which]
        rows = jnp.where(is_last, entries.keys[positions] - batch_index * catalog.rows - first_row, -1)
        return store(group, which, xla_tables.row_indices(batch_index, rows), sums)

    for tables in _tables_by_width(entries):
        group = _sum_tables(entries, starts, tables, functools.partial(by_row, tables), [targets[n] for n in tables])
        results.update(zip(tables, group, strict=True))
    return list(results.values())


def _sum_tables(
    entries: SortedEntries, starts: jax.Array, tables: list[int], store: Callable[..., Any], target: Any
) -> Any:
    """Runs the segment sum over some tables of one width, in every batch element.

    Each chunk goes to `store(target, batch_index, which, positions, is_last, sums)`, and is from `tables[which]`.
    """
    catalog, unit = entries.catalog, entries.values.shape[1]
    width = catalog.widths[tables[0]]
    size = chunk_size(len(entries.keys), len(starts) - 1, width)

    def load_rows(chunk: Chunk) -> jax.Array:
        span = width if width < unit else -(-width // unit) * unit
        rows = rows_at(entries.values, entries.sources[chunk.positions], span)[:, :width]
        return rows if entries.scales is None else jnp.where(rows == 0, 0, rows * entries.scales[chunk.positions, None])

    def one(batch_index: jax.Array, target: Any) -> Any:
        def store_chunk(target: Any, chunk: Chunk, is_last: jax.Array, sums: jax.Array) -> Any:
            return store(target, batch_index, chunk.range, chunk.positions, is_last, sums)

        firsts = batch_index * len(catalog.heights) + np.array(tables, np.int32)
        ranges = Ranges(starts[firsts], starts[firsts + 1], size)
        return segment_sum(entries.keys, ranges, width, load_rows, store_chunk, target)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(entries.batch_count), one, target)
