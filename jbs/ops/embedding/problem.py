"""Describes a table-batched embedding (TBE) problem: the tables' shapes, the features, and a request's arrays."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape

type Arrays = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Catalog:
    """The shapes of some tables. A global row index numbers their rows as if the tables were concatenated."""

    heights: Shape
    widths: Shape
    group_size: int = 0  # of MX4 tables, or 0 for floats

    @functools.cached_property
    def effective_heights(self) -> Shape:
        """The heights, except that a table with no columns counts as having no rows."""
        return tuple(height if width else 0 for height, width in zip(self.heights, self.widths, strict=True))

    @functools.cached_property
    def first_rows(self) -> Shape:
        """The global index of each table's first row, followed by the total number of rows."""
        return (0, *itertools.accumulate(self.effective_heights))

    @property
    def rows(self) -> int:
        return self.first_rows[-1]

    @property
    def width(self) -> int:
        return max(self.widths)

    def only(self, kept: tuple[bool, ...]) -> "Catalog":
        """Returns a catalog in which the tables that are not kept have no rows."""
        return dataclasses.replace(self, heights=tuple(h * keep for h, keep in zip(self.heights, kept, strict=True)))


class Feature(NamedTuple):
    """A range of bags that read one table. Its bag `b` writes its result at the unit `start + b * stride`."""

    table: int
    first_bag: int
    bags: int
    start: int
    stride: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static description of a pooled lookup.

    The result is stored as `[units, unit]`. A unit is the greatest common divisor of the features' widths, so every
    bag's result is a whole number of units.
    """

    catalog: Catalog
    tables: Shape  # the table that each feature reads
    batch_sizes: Shape
    is_concatenated: bool  # whether the features' results are side by side in one matrix, not one after another
    is_mean: bool
    has_equal_bags: bool = False  # whether all the bags are known to have one length

    @functools.cached_property
    def widths(self) -> Shape:
        return tuple(self.catalog.widths[table] for table in self.tables)

    @functools.cached_property
    def unit(self) -> int:
        return math.gcd(*self.widths) or 1

    @property
    def units(self) -> int:
        return sum(bags * width for bags, width in zip(self.batch_sizes, self.widths, strict=True)) // self.unit

    @functools.cached_property
    def features(self) -> tuple[Feature, ...]:
        features, first_bag, start, total = [], 0, 0, sum(self.widths) // self.unit
        for table, bags, width in zip(self.tables, self.batch_sizes, self.widths, strict=True):
            features.append(
                Feature(table, first_bag, bags, start, total if self.is_concatenated else width // self.unit)
            )
            first_bag += bags
            start += width // self.unit * (1 if self.is_concatenated else bags)
        return tuple(features)

    def per_bag(self, values: list[int]) -> jax.Array:
        """Expands one value for each feature into one value for each bag."""
        bags = jnp.arange(sum(self.batch_sizes), dtype=jnp.int32)
        if len(set(self.batch_sizes)) == 1:
            return jnp.array(values, jnp.int32)[bags // self.batch_sizes[0]]
        ends = np.cumsum(self.batch_sizes, dtype=np.int32)
        return jnp.array(values, jnp.int32)[jnp.searchsorted(ends, bags, side="right", method="scan_unrolled")]


class Bags(NamedTuple):
    """A batch of requests, with at least one index and one bag. Offsets never decrease, and lie within the indices."""

    indices: jax.Array
    offsets: jax.Array
    weights: jax.Array | None

    def batch(self, *others: Shape) -> Shape:
        """The broadcast of these arrays' batch shapes with `others`."""
        return jnp.broadcast_shapes(*(x.shape[:-1] for x in self if x is not None), *others)


class BagMembership(NamedTuple):
    """For each index of a batch of requests: its bag, whether its table has that row, and its mean's divisor."""

    bag: jax.Array
    is_valid: jax.Array
    divisor: jax.Array | None

    @classmethod
    def of(cls, plan: Plan, bags: Bags) -> "BagMembership":
        heights = plan.per_bag([plan.catalog.effective_heights[table] for table in plan.tables])

        @functools.partial(jnp.vectorize, signature="(n),(b)->(n),(n),(n)")
        def membership(indices: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            bag = jnp.cumsum(jnp.zeros_like(indices).at[offsets].add(1, mode="drop"), dtype=jnp.int32) - 1
            is_valid = (indices >= 0) & (
                indices < heights.at[bag].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            )
            bag = jnp.clip(bag, 0, len(heights) - 1)
            counts = jnp.diff(jnp.cumulative_sum(is_valid, dtype=jnp.int32, include_initial=True)[offsets])
            return bag, is_valid, jnp.maximum(counts, 1).astype(jnp.float32)[bag]

        bag, is_valid, divisor = membership(bags.indices, bags.offsets)
        return cls(bag, is_valid, divisor if plan.is_mean else None)


def batch_indices(batch: Shape) -> jax.Array:
    """The flat index of each element of a batch, as `[*batch, 1]`."""
    return jnp.arange(math.prod(batch), dtype=jnp.int32).reshape((*batch, 1))
