"""Pooled lookups and their gradients in plain JAX, as segment sums over one feature or table at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.ops.common.random_bits import rounded_stochastically
from jbs.ops.embedding import xla_segment_sum
from jbs.ops.embedding.problem import Arrays, BagMembership, Bags, Feature, Plan, batch_indices
from jbs.ops.embedding.sorted_entries import SortedEntries, optimizer_step
from jbs.ops.quantize.xla import dequantize


def pooled_lookup(plan: Plan, tables: Arrays, bags: Bags, dtype: Any) -> jax.Array:

    def one(request: _Request) -> jax.Array:
        parts = [request.pool(feature, dtype) for feature in plan.features]
        joined = jnp.concatenate(parts, axis=1) if plan.is_concatenated else jnp.concatenate([x.ravel() for x in parts])
        return joined.reshape(plan.units, plan.unit)

    return _for_each_request(one, plan, tables, bags, jnp.zeros((0, 0)))


def weight_gradient(plan: Plan, tables: Arrays, bags: Bags, cotangent: jax.Array) -> jax.Array:

    def one(request: _Request) -> jax.Array:
        return functools.reduce(
            request.weight_gradients, plan.features, jnp.zeros(request.bags.indices.shape, jnp.float32)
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

    def pool(self, feature: Feature, dtype: Any) -> jax.Array:
        """Returns the feature's pooled `[bags, width]` result."""

        def load_rows(positions: jax.Array) -> jax.Array:
            rows, weights = self._rows(feature, positions), self.bags.weights
            rows = rows if weights is None else rows * weights[positions, None].astype(jnp.float32)
            return jnp.where(self.membership.is_valid[positions, None], rows, 0)

        def store(result: jax.Array, positions: jax.Array, is_last: jax.Array, sums: jax.Array) -> jax.Array:
            bags = jnp.where(is_last, self.membership.bag[positions] - feature.first_bag, feature.bags)
            return result.at[bags].set(self._divide_if_mean(sums, positions).astype(dtype), mode="drop")

        zeros = jnp.zeros((feature.bags, self.plan.catalog.widths[feature.table]), dtype)
        if self._is_empty(feature):
            return zeros
        return xla_segment_sum.segment_sum(self.membership.bag, *self._range(feature), load_rows, store, zeros)

    def weight_gradients(self, result: jax.Array, feature: Feature) -> jax.Array:
        """Returns `result` with the gradients of this feature's weights written into it."""

        def step(positions: jax.Array, is_inside: jax.Array, result: jax.Array) -> jax.Array:
            rows = self._rows(feature, positions)
            sources = feature.start + (self.membership.bag[positions] - feature.first_bag) * feature.stride
            products = (rows * rows_at(self.cotangent, sources, rows.shape[1])).sum(1, keepdims=True)
            targets = jnp.where(is_inside & self.membership.is_valid[positions], positions, len(result))
            return result.at[targets].set(self._divide_if_mean(products, positions)[:, 0], mode="drop")

        return (
            result if self._is_empty(feature) else xla_segment_sum.for_each_chunk(*self._range(feature), step, result)
        )

    def _is_empty(self, feature: Feature) -> bool:
        return not (feature.bags and self.plan.catalog.effective_heights[feature.table])

    def _range(self, feature: Feature) -> tuple[jax.Array, jax.Array, int]:
        """The start and stop of the feature's indices, and the size of the chunks to read them in."""
        offsets, width = self.bags.offsets, self.plan.catalog.widths[feature.table]
        size = xla_segment_sum.chunk_size(len(self.bags.indices), len(self.plan.features), width)
        return offsets[feature.first_bag], offsets[feature.first_bag + feature.bags], size

    def _rows(self, feature: Feature, positions: jax.Array) -> jax.Array:
        catalog = self.plan.catalog
        rows = self.tables[feature.table].at[self.batch_index, self.bags.indices[positions]].get(mode="clip")
        if catalog.group_size:
            return dequantize(rows, catalog.group_size, catalog.widths[feature.table], jnp.float32)
        return rows.astype(jnp.float32)

    def _divide_if_mean(self, rows: jax.Array, positions: jax.Array) -> jax.Array:
        return rows if self.membership.divisor is None else rows / self.membership.divisor[positions, None]


def dense_gradient(entries: SortedEntries, dtype: Any) -> Arrays:

    def store(gradient: jax.Array, batch_index: jax.Array, rows: jax.Array, sums: jax.Array) -> jax.Array:
        return gradient.at[batch_index, rows].set(sums.astype(dtype), mode="drop")

    shapes = list(zip(entries.catalog.heights, entries.catalog.widths, strict=True))
    results = _update_tables(entries, [jnp.zeros((entries.batch_count, *shape), dtype) for shape in shapes], store)
    return tuple(x.reshape((*entries.batch, *shape)) for x, shape in zip(results, shapes, strict=True))


def sparse_gradient(entries: SortedEntries, capacity: int) -> jax.Array:
    catalog, starts = entries.catalog, entries.table_starts()
    segment_ids = jnp.cumsum(jnp.diff(entries.keys, prepend=entries.keys[0]) != 0, dtype=jnp.int32)

    def store(
        values: jax.Array, batch_index: jax.Array, positions: jax.Array, is_last: jax.Array, sums: jax.Array
    ) -> jax.Array:
        slots = jnp.where(
            is_last, segment_ids[positions] - segment_ids[starts[batch_index * len(catalog.heights)]], capacity
        )
        return values.at[batch_index, slots, : sums.shape[1]].set(sums, mode="drop")

    values = jnp.zeros((entries.batch_count, capacity, catalog.width), jnp.float32)
    for table in range(len(catalog.heights)):
        values = _sum_table(entries, starts, table, store, values)
    return values.reshape((*entries.batch, capacity, catalog.width))


def step(entries: SortedEntries, tables: Arrays, states: Arrays, rates: jax.Array) -> tuple[Arrays, Arrays]:

    def flat(x: jax.Array) -> jax.Array:
        return x.reshape((entries.batch_count, *x.shape[len(entries.batch) :]))

    def store(pair: Any, batch_index: jax.Array, rows: jax.Array, sums: jax.Array) -> Any:
        table, state = jax.tree.map(lambda x: x.at[batch_index, rows].get(mode="clip"), pair)
        new, state = optimizer_step(table, state, sums, flat(rates)[batch_index])
        if table.dtype != jnp.float32:
            new = rounded_stochastically(new, table.dtype, flat(rates)[batch_index, 2], rows)
        return jax.tree.map(lambda x, values: x.at[batch_index, rows].set(values, mode="drop"), pair, (new, state))

    pairs = list(zip(tables, states or [None] * len(tables), strict=True))
    changed = _update_tables(entries, jax.tree.map(flat, pairs), store)
    new_tables, new_states = zip(*jax.tree.map(lambda x, old: x.reshape(old.shape), changed, pairs), strict=True)
    return new_tables, new_states if states else ()


def _update_tables(entries: SortedEntries, targets: list[Any], store: Callable[..., Any]) -> list[Any]:
    """Updates each table's target by calling `store(target, batch_index, rows, sums)` on every chunk of entries.

    Where `sums` does not hold a finished segment's sum, the row is past the table's end, and `store` must drop it.
    """
    catalog, starts = entries.catalog, entries.table_starts()

    def by_row(
        table: int, target: Any, batch_index: jax.Array, positions: jax.Array, is_last: jax.Array, sums: jax.Array
    ) -> Any:
        rows = entries.keys[positions] - batch_index * catalog.rows - catalog.first_rows[table]
        return store(target, batch_index, jnp.where(is_last, rows, catalog.heights[table]), sums)

    return [_sum_table(entries, starts, n, functools.partial(by_row, n), target) for n, target in enumerate(targets)]


def _sum_table(entries: SortedEntries, starts: jax.Array, table: int, store: Callable[..., Any], target: Any) -> Any:
    """Runs the segment sum over one table's entries in every batch element, and passes each chunk to `store`."""
    catalog, width = entries.catalog, entries.catalog.widths[table]
    units, unit = entries.values.shape
    # No bag reads a table that is wider than the result.
    if not catalog.effective_heights[table] or width > units * unit:
        return target
    size = xla_segment_sum.chunk_size(len(entries.keys), len(starts) - 1, width)

    def load_rows(positions: jax.Array) -> jax.Array:
        span = width if width < unit else -(-width // unit) * unit
        rows = rows_at(entries.values, entries.sources[positions], span)[:, :width]
        return rows if entries.scales is None else jnp.where(rows == 0, 0, rows * entries.scales[positions, None])

    def one(batch_index: jax.Array, target: Any) -> Any:
        batch_table = batch_index * len(catalog.heights) + table
        start, stop = starts[batch_table], starts[batch_table + 1]
        return xla_segment_sum.segment_sum(
            entries.keys, start, stop, size, load_rows, lambda x, *sums: store(x, batch_index, *sums), target
        )

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(entries.batch_count), one, target)
