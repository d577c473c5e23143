"""What the routines for embedding bags take: the shapes of the tables, the features, and a request's arrays."""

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
    """The shapes of some tables. Their rows are numbered in one sequence, table after table."""

    heights: Shape
    widths: Shape
    group_size: int = 0  # of MX4 tables, or 0 for floats

    @functools.cached_property
    def usable(self) -> Shape:
        """The heights, with 0 for a table of no columns."""
        return tuple(height if width else 0 for height, width in zip(self.heights, self.widths, strict=True))

    @functools.cached_property
    def first_rows(self) -> Shape:
        """One for each table, then the number of rows."""
        return (0, *itertools.accumulate(self.usable))

    @property
    def rows(self) -> int:
        return self.first_rows[-1]

    @property
    def width(self) -> int:
        return max(self.widths)

    def only(self, kept: tuple[bool, ...]) -> "Catalog":
        """With no rows in the other tables."""
        return dataclasses.replace(self, heights=tuple(h * keep for h, keep in zip(self.heights, kept, strict=True)))


class Feature(NamedTuple):
    """The bags that read one table, and where their results lie, in units."""

    table: int
    first_bag: int
    bags: int
    start: int
    stride: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """A lookup. Its result is `[units, unit]`, where a unit divides every feature's width."""

    catalog: Catalog
    tables: Shape  # of each feature
    batch_sizes: Shape
    is_joined: bool  # whether the features' results lie side by side in one matrix, or one after another
    is_mean: bool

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
            features.append(Feature(table, first_bag, bags, start, total if self.is_joined else width // self.unit))
            first_bag += bags
            start += width // self.unit * (1 if self.is_joined else bags)
        return tuple(features)

    def for_each_bag(self, values: list[int]) -> jax.Array:
        """From a number for each feature."""
        bags = jnp.arange(sum(self.batch_sizes), dtype=jnp.int32)
        if len(set(self.batch_sizes)) == 1:
            return jnp.array(values, jnp.int32)[bags // self.batch_sizes[0]]
        ends = np.cumsum(self.batch_sizes, dtype=np.int32)
        return jnp.array(values, jnp.int32)[jnp.searchsorted(ends, bags, side="right", method="scan_unrolled")]


class Bags(NamedTuple):
    """A batch of requests, with at least one index and one bag. The offsets never fall, and lie within the indices."""

    indices: jax.Array
    offsets: jax.Array
    weights: jax.Array | None

    def batch(self, *others: Shape) -> Shape:
        """What their batch shapes and some others broadcast to."""
        return jnp.broadcast_shapes(*(x.shape[:-1] for x in self if x is not None), *others)


class Members(NamedTuple):
    """For each index of a batch of requests: its bag, whether its table has that row, and what a mean divides it by."""

    bag: jax.Array
    is_used: jax.Array
    divisor: jax.Array | None

    @classmethod
    def of(cls, plan: Plan, bags: Bags) -> "Members":
        heights = plan.for_each_bag([plan.catalog.usable[table] for table in plan.tables])

        @functools.partial(jnp.vectorize, signature="(n),(b)->(n),(n),(n)")
        def members(indices: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            bag = jnp.cumsum(jnp.zeros_like(indices).at[offsets].add(1, mode="drop"), dtype=jnp.int32) - 1
            is_used = (indices >= 0) & (
                indices < heights.at[bag].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            )
            bag = jnp.clip(bag, 0, len(heights) - 1)
            counts = jnp.diff(jnp.cumulative_sum(is_used, dtype=jnp.int32, include_initial=True)[offsets])
            return bag, is_used, jnp.maximum(counts, 1).astype(jnp.float32)[bag]

        bag, is_used, divisor = members(bags.indices, bags.offsets)
        return cls(bag, is_used, divisor if plan.is_mean else None)


def matrix_numbers(batch: Shape) -> jax.Array:
    """`[*batch, 1]`, counting up."""
    return jnp.arange(math.prod(batch), dtype=jnp.int32).reshape((*batch, 1))
