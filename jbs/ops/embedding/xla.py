"""Lookups in plain JAX: feature by feature, and a chunk of indices at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.ops.common.random_bits import rounded_stochastically
from jbs.ops.embedding import xla_segment_sum
from jbs.ops.embedding.problem import Arrays, Bags, Feature, Members, Plan, matrix_numbers
from jbs.ops.embedding.sorted_entries import Entries, stepped
from jbs.ops.quantize.xla import dequantize


def look_up(plan: Plan, tables: Arrays, bags: Bags, dtype: Any) -> jax.Array:

    def one(request: _Request) -> jax.Array:
        parts = [request.sums(feature, dtype) for feature in plan.features]
        joined = jnp.concatenate(parts, axis=1) if plan.is_joined else jnp.concatenate([x.ravel() for x in parts])
        return joined.reshape(plan.units, plan.unit)

    return _for_each_request(one, plan, tables, bags, jnp.zeros((0, 0)))


def weight_gradient(plan: Plan, tables: Arrays, bags: Bags, cotangent: jax.Array) -> jax.Array:

    def one(request: _Request) -> jax.Array:
        return functools.reduce(request.products, plan.features, jnp.zeros(request.bags.indices.shape, jnp.float32))

    return _for_each_request(one, plan, tables, bags, cotangent)


def rows_at(values: jax.Array, sources: jax.Array, width: int) -> jax.Array:
    """The float32 rows that begin at some units of `[units, unit]` values."""
    sizes = -(-width // values.shape[1]), min(width, values.shape[1])
    rows = jax.vmap(lambda source: jax.lax.dynamic_slice(values, (source, jnp.int32(0)), sizes))(sources)
    return rows.reshape(-1, width).astype(jnp.float32)


def _for_each_request(
    fn: Callable[["_Request"], jax.Array], plan: Plan, tables: Arrays, bags: Bags, cotangent: jax.Array
) -> jax.Array:
    batch = bags.batch(tables[0].shape[:-2], cotangent.shape[:-2])

    def numbers(own: Shape) -> jax.Array:
        return jnp.broadcast_to(matrix_numbers(own), (*batch, 1)).ravel()

    def flat(x: jax.Array, rank: int) -> jax.Array:
        return x.reshape((math.prod(x.shape[:-rank]), *x.shape[-rank:]))

    def one(places: Any) -> jax.Array:
        matrix, cotangent_place, bag_places = places
        own = jax.tree.map(lambda x, place: flat(x, 1)[place], bags, bag_places)
        return fn(_Request(plan, tuple(flat(x, 2) for x in tables), matrix, own, flat(cotangent, 2)[cotangent_place]))

    places = numbers(tables[0].shape[:-2]), numbers(cotangent.shape[:-2])
    results = jax.lax.map(one, (*places, jax.tree.map(lambda x: numbers(x.shape[:-1]), bags)))
    return results.reshape((*batch, *results.shape[1:]))


class _Request:
    """One request of a batch, which reads the tables at `matrix`."""

    def __init__(self, plan: Plan, tables: Arrays, matrix: jax.Array, bags: Bags, cotangent: jax.Array) -> None:
        self.plan, self.tables, self.matrix, self.bags, self.cotangent = plan, tables, matrix, bags, cotangent
        self.members = Members.of(plan, bags)

    def sums(self, feature: Feature, dtype: Any) -> jax.Array:
        def terms(places: jax.Array) -> jax.Array:
            rows, weights = self._rows(feature, places), self.bags.weights
            rows = rows if weights is None else rows * weights[places, None].astype(jnp.float32)
            return jnp.where(self.members.is_used[places, None], rows, 0)

        def take(result: jax.Array, places: jax.Array, is_last: jax.Array, sums: jax.Array) -> jax.Array:
            bags = jnp.where(is_last, self.members.bag[places] - feature.first_bag, feature.bags)
            return result.at[bags].set(self._divided(sums, places).astype(dtype), mode="drop")

        zeros = jnp.zeros((feature.bags, self.plan.catalog.widths[feature.table]), dtype)
        if self._is_idle(feature):
            return zeros
        return xla_segment_sum.sum_runs(self.members.bag, *self._range(feature), terms, take, zeros)

    def products(self, result: jax.Array, feature: Feature) -> jax.Array:
        def step(places: jax.Array, is_inside: jax.Array, result: jax.Array) -> jax.Array:
            rows = self._rows(feature, places)
            sources = feature.start + (self.members.bag[places] - feature.first_bag) * feature.stride
            products = (rows * rows_at(self.cotangent, sources, rows.shape[1])).sum(1, keepdims=True)
            targets = jnp.where(is_inside & self.members.is_used[places], places, len(result))
            return result.at[targets].set(self._divided(products, places)[:, 0], mode="drop")

        return result if self._is_idle(feature) else xla_segment_sum.walk(*self._range(feature), step, result)

    def _is_idle(self, feature: Feature) -> bool:
        return not (feature.bags and self.plan.catalog.usable[feature.table])

    def _range(self, feature: Feature) -> tuple[jax.Array, jax.Array, int]:
        offsets, width = self.bags.offsets, self.plan.catalog.widths[feature.table]
        size = xla_segment_sum.chunk_size(len(self.bags.indices), len(self.plan.features), width)
        return offsets[feature.first_bag], offsets[feature.first_bag + feature.bags], size

    def _rows(self, feature: Feature, places: jax.Array) -> jax.Array:
        catalog = self.plan.catalog
        rows = self.tables[feature.table].at[self.matrix, self.bags.indices[places]].get(mode="clip")
        if catalog.group_size:
            return dequantize(rows, catalog.group_size, catalog.widths[feature.table], jnp.float32)
        return rows.astype(jnp.float32)

    def _divided(self, rows: jax.Array, places: jax.Array) -> jax.Array:
        return rows if self.members.divisor is None else rows / self.members.divisor[places, None]


def dense_sums(entries: Entries, dtype: Any) -> Arrays:

    def take(gradient: jax.Array, matrix: jax.Array, rows: jax.Array, sums: jax.Array) -> jax.Array:
        return gradient.at[matrix, rows].set(sums.astype(dtype), mode="drop")

    shapes = list(zip(entries.catalog.heights, entries.catalog.widths, strict=True))
    results = _change(entries, [jnp.zeros((entries.matrices, *shape), dtype) for shape in shapes], take)
    return tuple(x.reshape((*entries.batch, *shape)) for x, shape in zip(results, shapes, strict=True))


def sparse_sums(entries: Entries, capacity: int) -> jax.Array:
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
    size = xla_segment_sum.chunk_size(len(entries.keys), len(starts) - 1, width)

    def terms(places: jax.Array) -> jax.Array:
        span = width if width < unit else -(-width // unit) * unit
        rows = rows_at(entries.values, entries.sources[places], span)[:, :width]
        return rows if entries.scales is None else jnp.where(rows == 0, 0, rows * entries.scales[places, None])

    def one(matrix: jax.Array, target: Any) -> Any:
        part = matrix * len(catalog.heights) + table
        start, stop = starts[part], starts[part + 1]
        return xla_segment_sum.sum_runs(
            entries.keys, start, stop, size, terms, lambda x, *sums: take(x, matrix, *sums), target
        )

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(entries.matrices), one, target)
