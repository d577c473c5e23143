"""The softmax gradient as a dense part plus a sparse part, with their arithmetic in plain JAX.

A shifted logit is `(logit - row_max) / temperature`, where `row_max` is the row's greatest logit.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbs.ops.logits.vocabulary import UNDIVIDED, Vocabulary

# The row_max of a row that is all -inf.
LOWEST = np.finfo(np.float32).min
# A shifted logit so low that its exponential is exactly 0.
MIN_SHIFTED = -110.0


class DenseTerms(NamedTuple):
    """The dense part of the gradient: a sum of terms `exp(shifted) * (constant + slope * shifted)`.

    Each field is `[..., terms]`. A row has one term for each temperature that it was used with. A `row_max` of +inf
    makes a term 0, whatever the logits hold.
    """

    row_max: jax.Array
    temperature: jax.Array
    constant: jax.Array
    slope: jax.Array

    def evaluate(self, logits: jax.Array) -> jax.Array:
        """Returns the float32 sum of the terms for `[..., N]` logits."""

        def term(index: jax.Array | int) -> jax.Array:
            row_max, temperature, constant, slope = (jax.lax.dynamic_index_in_dim(x, index, x.ndim - 1) for x in self)
            shifted = clamp_shifted((logits.astype(jnp.float32) - row_max) / temperature)
            return jnp.exp(shifted) * (constant + slope * shifted)

        count = self.row_max.shape[-1]
        return term(0) if count == 1 else jax.lax.fori_loop(1, count, lambda n, acc: acc + term(n), term(0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseTerms:
    """The sparse part of the gradient: `[..., K]` float32 values to add at indices that are unique within a row.

    An index equal to the size of the vocabulary adds nothing.
    """

    index: jax.Array
    values: jax.Array

    @classmethod
    def coalesced(cls, index: jax.Array, values: jax.Array, vocabulary: int) -> "SparseTerms":
        """Sums the values of duplicate indices, by a segmented scan whose order of additions is deterministic."""
        count = index.shape[-1]
        if count <= 1:
            return cls(index, values)

        def offset_by(x: jax.Array, step: int) -> jax.Array:
            edges = [(0, 0, 0)] * (x.ndim - 1) + [(step, -step, 0)]
            return jax.lax.pad(x, jnp.array(-1, x.dtype), edges)

        index, values = jax.lax.sort((index, values), is_stable=True, num_keys=1)
        for step in (1 << bit for bit in range((count - 1).bit_length())):
            values += jnp.where(offset_by(index, step) == index, offset_by(values, step), 0)
        return cls(jnp.where(offset_by(index, -1) == index, vocabulary, index), values)

    def scatter_into(self, dense: jax.Array, values: jax.Array) -> jax.Array:
        """Returns `dense` with the entries at these indices replaced by `values`."""
        return jnp.put_along_axis(dense, self.index, values.astype(dense.dtype), -1, inplace=False, mode="drop")


def clamp_shifted(shifted: jax.Array) -> jax.Array:
    """Clamps shifted logits from below, so that multiplying by a weight of 0 gives 0. NaN is clamped too."""
    return jnp.where(shifted > MIN_SHIFTED, shifted, MIN_SHIFTED)


def moments_of(shifted: jax.Array, order: int) -> list[jax.Array]:
    """Each row's sum of `exp(shifted) * shifted**n`, for each n from 0 to `order`."""
    return [(jnp.exp(shifted) * clamp_shifted(shifted) ** power).sum(-1) for power in range(order + 1)]


def merged_moments(
    maxes: jax.Array, moments: list[jax.Array], temperature: Any, vocabulary: Vocabulary = UNDIVIDED
) -> list[jax.Array]:
    """Merges the `[..., parts]` maxima and moments of the parts of each row into `row_max` and the row's moments.

    The other devices of `vocabulary` have further parts.
    """
    if maxes.shape[-1] == 1 and not vocabulary.axes:
        return [maxes, *moments]
    # Rescale each part from its own maximum to the row's. The powers of `shifted + shift` expand binomially.
    row_max = vocabulary.max(maxes.max(-1, keepdims=True))
    shift = clamp_shifted((maxes - row_max) / temperature)
    rescaled = (sum(math.comb(n, k) * shift ** (n - k) * moments[k] for k in range(n + 1)) for n in range(len(moments)))
    return [row_max, *vocabulary.sum([(x * jnp.exp(shift)).sum(-1, keepdims=True) for x in rescaled])]


def gather_logits(logits: jax.Array, index: jax.Array) -> jax.Array:
    """Gathers the logits at `[..., K]` indices, as float32. An index past the end reads the last logit."""
    return jnp.take_along_axis(logits, index, -1, mode="clip").astype(jnp.float32)
