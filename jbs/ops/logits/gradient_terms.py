"""What the routines for logits take and give, and their arithmetic in plain JAX.

A gap is `(logit - peak) / temperature`, where the peak is the row's greatest logit.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The peak of a row that holds only -inf.
LOWEST = np.finfo(np.float32).min
# A gap whose weight is exactly 0.
FLOOR = -110.0


class Terms(NamedTuple):
    """The dense part of a gradient: the sum of `exp(gap) * (constant + slope * gap)` over the last axis of these.

    A row has one term for each temperature that it was used at. A peak of +inf makes a term 0, whatever the logits.
    """

    peak: jax.Array
    temperature: jax.Array
    constant: jax.Array
    slope: jax.Array

    def at(self, logits: jax.Array) -> jax.Array:
        """The float32 sum for `[..., N]` logits."""

        def term(number: jax.Array | int) -> jax.Array:
            peak, temperature, constant, slope = (jax.lax.dynamic_index_in_dim(x, number, x.ndim - 1) for x in self)
            gaps = floored((logits.astype(jnp.float32) - peak) / temperature)
            return jnp.exp(gaps) * (constant + slope * gaps)

        count = self.peak.shape[-1]
        return term(0) if count == 1 else jax.lax.fori_loop(1, count, lambda n, total: total + term(n), term(0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Picks:
    """The sparse part of a gradient: `[..., K]` float32 values, to add at indices that differ within a row.

    An index equal to the size of the vocabulary adds nothing.
    """

    index: jax.Array
    values: jax.Array

    @classmethod
    def merged(cls, index: jax.Array, values: jax.Array, vocabulary: int) -> "Picks":
        """Sums the values of equal indices, in an order that is the same on every run."""
        count = index.shape[-1]
        if count <= 1:
            return cls(index, values)

        def shifted(x: jax.Array, step: int) -> jax.Array:
            edges = [(0, 0, 0)] * (x.ndim - 1) + [(step, -step, 0)]
            return jax.lax.pad(x, jnp.array(-1, x.dtype), edges)

        index, values = jax.lax.sort((index, values), is_stable=True, num_keys=1)
        for step in (1 << bit for bit in range((count - 1).bit_length())):
            values += jnp.where(shifted(index, step) == index, shifted(values, step), 0)
        return cls(jnp.where(shifted(index, -1) == index, vocabulary, index), values)

    def written(self, dense: jax.Array, values: jax.Array) -> jax.Array:
        """`dense`, with `values` at the indices."""
        return jnp.put_along_axis(dense, self.index, values.astype(dense.dtype), -1, inplace=False, mode="drop")


def floored(gaps: jax.Array) -> jax.Array:
    """Finite gaps, which a weight of 0 can multiply. NaN becomes the floor too."""
    return jnp.where(gaps > FLOOR, gaps, FLOOR)


def picked(logits: jax.Array, index: jax.Array) -> jax.Array:
    """The float32 logits at `[..., K]` indices. One past the end reads the last."""
    return jnp.take_along_axis(logits, index, -1, mode="clip").astype(jnp.float32)
