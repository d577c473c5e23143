"""Sorts the entries of an embedding gradient by row for a segment sum, and defines the optimiser step on a row."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.ops.embedding.problem import BagMembership, Bags, Catalog, Plan, batch_indices


@dataclasses.dataclass(frozen=True)
class SortedEntries:
    """A gradient of the tables in coordinate (COO) form, sorted by row. A row may have many entries.

    Entry `i` adds `scales[i]` times the values that begin at `sources[i]` to the table row that `keys[i]` names.

    Attributes:
        catalog: The shapes of the tables.
        batch: The batch shape of the tables.
        keys: `batch_index * catalog.rows + global_row`, in increasing order. An entry that adds nothing has a key past
            all of those, so it sorts last.
        values: `[units, unit]`. A row that is wider than one unit continues into the next units.
        sources: The unit at which each entry's values begin.
        scales: float32, or None if all are 1. A value of 0 adds 0, even if its scale is NaN.
    """

    catalog: Catalog
    batch: Shape
    keys: jax.Array
    values: jax.Array
    sources: jax.Array
    scales: jax.Array | None

    @classmethod
    def of_bags(cls, plan: Plan, bags: Bags, cotangent: jax.Array, catalog: Catalog, batch: Shape) -> "SortedEntries":
        """The entries of a lookup's gradient, for the tables that have rows in `catalog`, summed down to `batch`."""
        bag, is_valid, divisor = BagMembership.of(plan, bags)
        first_row = plan.per_bag([catalog.first_rows[t] if catalog.effective_heights[t] else -1 for t in plan.tables])[
            bag
        ]
        rows = jnp.where(is_valid & (first_row >= 0), first_row + bags.indices, -1)
        first_bag, start, stride = (
            plan.per_bag([getattr(feature, name) for feature in plan.features])
            for name in ("first_bag", "start", "stride")
        )
        sources = start + (jnp.arange(len(start), dtype=jnp.int32) - first_bag) * stride
        scales = None if bags.weights is None else bags.weights.astype(jnp.float32)
        if divisor is not None:
            scales = (1 if scales is None else scales) / divisor
        return cls._sorted(catalog, batch, rows, cotangent, sources[bag], scales)

    @classmethod
    def of_rows(
        cls, rows: jax.Array, scales: jax.Array | None, values: jax.Array, catalog: Catalog, batch: Shape
    ) -> "SortedEntries":
        """The entries of a sparse gradient: `[..., K]` global rows and scales, and `[..., K, width]` values."""
        sources = jax.lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 1)
        return cls._sorted(catalog, batch, rows, values, sources, scales)

    @classmethod
    def _sorted(
        cls,
        catalog: Catalog,
        batch: Shape,
        rows: jax.Array,
        values: jax.Array,
        sources: jax.Array,
        scales: jax.Array | None,
    ) -> "SortedEntries":
        end = checks.count("the number of rows in the whole batch of tables", math.prod(batch) * catalog.rows)
        checks.count("the number of rows in the whole batch of gradients", math.prod(values.shape[:-1]))
        keys = jnp.where((rows >= 0) & (rows < catalog.rows), batch_indices(batch) * catalog.rows + rows, end)
        sources = batch_indices(values.shape[:-2]) * values.shape[-2] + sources
        shape = jnp.broadcast_shapes(keys.shape, sources.shape, () if scales is None else scales.shape)
        count = checks.count("the number of indices in the whole batch of requests", math.prod(shape))
        keys, sources = jnp.broadcast_to(keys, shape).ravel(), jnp.broadcast_to(sources, shape).ravel()
        # XLA has a radix sort on GPUs, but only for unsigned keys with a single payload array.
        payload = sources if scales is None else jnp.arange(count, dtype=jnp.int32)
        keys, payload = jax.lax.sort((keys.astype(jnp.uint32), payload), is_stable=True, num_keys=1)
        if scales is None:
            sources = payload
        else:
            sources, scales = sources[payload], jnp.broadcast_to(scales, shape).ravel()[payload]
        return cls(catalog, batch, keys.astype(jnp.int32), values.reshape(-1, values.shape[-1]), sources, scales)

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)

    def table_starts(self) -> jax.Array:
        """The first entry of each table in each batch element, followed by the number of valid entries."""
        firsts = batch_indices((self.batch_count,)) * self.catalog.rows + np.array([self.catalog.first_rows[:-1]], "i4")
        keys = jnp.append(firsts, jnp.int32(self.batch_count * self.catalog.rows))
        return jnp.searchsorted(self.keys, keys, method="scan_unrolled").astype(jnp.int32)

    def segments(self) -> tuple[jax.Array, jax.Array]:
        """Returns the first entry of each segment of equal keys, and the first segment of each batch element's tables.

        Like CSR row pointers, each array has a further element that marks where the last range ends.
        """
        count = len(self.keys)
        is_first = jnp.diff(self.keys, prepend=jnp.int32(-1)) != 0
        segments_before = jnp.cumulative_sum(is_first, dtype=jnp.int32, include_initial=True)
        size = min(count, self.batch_count * self.catalog.rows) + 1
        segment_ids = jnp.where(is_first, segments_before[:-1], size)
        starts = jnp.full(size, count, jnp.int32).at[segment_ids].set(jnp.arange(count, dtype=jnp.int32), mode="drop")
        return starts, segments_before[self.table_starts()]

    def unique_rows(self, capacity: int) -> jax.Array:
        """Returns `[*batch, capacity]`: the global rows that have entries, in increasing order, padded with -1."""
        starts, first_segments = self.segments()
        bounds = first_segments[:: len(self.catalog.heights), None]
        segment_ids = bounds[:-1] + jnp.arange(capacity, dtype=jnp.int32)[None]
        rows = self.keys[starts[segment_ids]] % self.catalog.rows
        return jnp.where(segment_ids < bounds[1:], rows, -1).reshape((*self.batch, capacity))


def optimizer_change(
    state: jax.Array | None, gradient: jax.Array, rates: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """What SGD or, given a `[..., R]` state, row-wise Adagrad adds to rows that have that `[..., R, width]` gradient.

    Also returns the new state. `rates` is `[..., 3]`: the learning rate, epsilon, and the step count, which seeds the
    stochastic rounding of 16-bit tables.
    """
    rate, eps = rates[..., :1], rates[..., 1:2]
    if state is not None:
        state = state + (gradient * gradient).sum(-1) / max(gradient.shape[-1], 1)
        # The inner `where`s keep the derivative finite for a row that has had no gradient.
        divisor = jnp.where(state == 0, 0, jnp.sqrt(jnp.where(state == 0, 1, state))) + eps
        rate = jnp.where(divisor == 0, 0, rate / jnp.where(divisor == 0, 1, divisor))
    return -rate[..., None] * gradient, state
