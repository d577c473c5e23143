"""The terms of the tables' gradient, sorted by row, and the step that an optimiser takes with a row's sum."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Shape
from jbs.ops.embedding.problem import Bags, Catalog, Members, Plan, matrix_numbers


@dataclasses.dataclass(frozen=True)
class Entries:
    """Each entry adds `scale` times the row of `values` that begins at `source` to the row of a table.

    Attributes:
        catalog: The tables, of which there is a batch.
        batch: Its shape.
        keys: Rising. A matrix's number times `catalog.rows`, plus the row. An entry that adds nothing has the greatest.
        values: `[units, unit]`. A row that is wider than a unit goes on into the next.
        sources: The units.
        scales: float32, or None for ones. A value of 0 adds 0, even if its scale is NaN.
    """

    catalog: Catalog
    batch: Shape
    keys: jax.Array
    values: jax.Array
    sources: jax.Array
    scales: jax.Array | None

    @classmethod
    def of_bags(cls, plan: Plan, bags: Bags, cotangent: jax.Array, catalog: Catalog, batch: Shape) -> "Entries":
        """The gradient of a lookup, for the tables that have rows in `catalog`, summed to that batch shape."""
        bag, is_used, divisor = Members.of(plan, bags)
        first_row = plan.for_each_bag([catalog.first_rows[t] if catalog.usable[t] else -1 for t in plan.tables])[bag]
        rows = jnp.where(is_used & (first_row >= 0), first_row + bags.indices, -1)
        first_bag, start, stride = (
            plan.for_each_bag([getattr(feature, name) for feature in plan.features])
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
    ) -> "Entries":
        """A sparse gradient: `[..., K]` row numbers and scales, and their `[..., K, width]` values."""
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
    ) -> "Entries":
        end = checks.count("the number of rows in the whole batch of tables", math.prod(batch) * catalog.rows)
        checks.count("the number of rows in the whole batch of gradients", math.prod(values.shape[:-1]))
        keys = jnp.where((rows >= 0) & (rows < catalog.rows), matrix_numbers(batch) * catalog.rows + rows, end)
        sources = matrix_numbers(values.shape[:-2]) * values.shape[-2] + sources
        shape = jnp.broadcast_shapes(keys.shape, sources.shape, () if scales is None else scales.shape)
        count = checks.count("the number of indices in the whole batch of requests", math.prod(shape))
        keys, sources = jnp.broadcast_to(keys, shape).ravel(), jnp.broadcast_to(sources, shape).ravel()
        # XLA has a radix sort on GPUs, but only for unsigned keys with one array beside them.
        carried = sources if scales is None else jnp.arange(count, dtype=jnp.int32)
        keys, carried = jax.lax.sort((keys.astype(jnp.uint32), carried), is_stable=True, num_keys=1)
        if scales is None:
            sources = carried
        else:
            sources, scales = sources[carried], jnp.broadcast_to(scales, shape).ravel()[carried]
        return cls(catalog, batch, keys.astype(jnp.int32), values.reshape(-1, values.shape[-1]), sources, scales)

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    def part_starts(self) -> jax.Array:
        """The first entry for each table of each matrix, then the number of entries that add something."""
        firsts = matrix_numbers((self.matrices,)) * self.catalog.rows + np.array([self.catalog.first_rows[:-1]], "i4")
        keys = jnp.append(firsts, jnp.int32(self.matrices * self.catalog.rows))
        return jnp.searchsorted(self.keys, keys, method="scan_unrolled").astype(jnp.int32)

    def runs(self) -> tuple[jax.Array, jax.Array]:
        """The first entry of each run of equal keys, and the first run for each table of each matrix.

        Each ends with what would come next.
        """
        count = len(self.keys)
        is_first = jnp.diff(self.keys, prepend=jnp.int32(-1)) != 0
        before = jnp.cumulative_sum(is_first, dtype=jnp.int32, include_initial=True)
        size = min(count, self.matrices * self.catalog.rows) + 1
        places = jnp.where(is_first, before[:-1], size)
        starts = jnp.full(size, count, jnp.int32).at[places].set(jnp.arange(count, dtype=jnp.int32), mode="drop")
        return starts, before[self.part_starts()]

    def touched(self, capacity: int) -> jax.Array:
        """`[*batch, capacity]`: the rows that have entries, rising, and then -1."""
        starts, first_runs = self.runs()
        bounds = first_runs[:: len(self.catalog.heights), None]
        runs = bounds[:-1] + jnp.arange(capacity, dtype=jnp.int32)[None]
        rows = self.keys[starts[runs]] % self.catalog.rows
        return jnp.where(runs < bounds[1:], rows, -1).reshape((*self.batch, capacity))


def stepped(
    rows: jax.Array, state: jax.Array | None, gradient: jax.Array, rates: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """float32 `[..., R, width]` rows after a step of SGD or, with a `[..., R]` state, of row-wise Adagrad.

    `rates` is `[..., 3]`: the learning rate, epsilon, and the count of steps that seeds the rounding to 16 bits.
    """
    rate, eps = rates[..., :1], rates[..., 1:2]
    if state is not None:
        state = state + (gradient * gradient).sum(-1) / max(rows.shape[-1], 1)
        # The inner `where`s keep the derivative finite for a row that has had no gradient.
        divisor = jnp.where(state == 0, 0, jnp.sqrt(jnp.where(state == 0, 1, state))) + eps
        rate = jnp.where(divisor == 0, 0, rate / jnp.where(divisor == 0, 1, divisor))
    return rows.astype(jnp.float32) - rate[..., None] * gradient, state
