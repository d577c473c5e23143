"""Lookups as dense products with matrices of zeros and ones, which plain loops fill in."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jbs import embedding
from tests.support.reference import Input


@dataclasses.dataclass
class Case:
    """Tables of some shapes, and a request for them."""

    shapes: list
    features: list
    sizes: list
    indices: np.ndarray
    offsets: np.ndarray
    is_joined: bool = True

    @classmethod
    def random(cls, rng, shapes, sizes=3, features=None, longest=4, padding=2):
        """With empty bags, and indices on both sides of each table. `sizes` is a list for `batch_sizes`."""
        features = list(range(len(shapes))) if features is None else features
        is_joined = isinstance(sizes, int)
        sizes = [sizes] * len(features) if is_joined else sizes
        heights = np.repeat([shapes[table][0] for table in features], sizes)
        lengths = rng.integers(longest + 1, size=len(heights))
        indices = np.append(rng.integers(-1, heights.repeat(lengths) + 1), np.zeros(padding))
        offsets = np.append(0, np.cumsum(lengths))
        return cls(shapes, features, sizes, indices.astype(np.int32), offsets.astype(np.int32), is_joined)

    def inputs(self, rng, dtype="float32", batch=()):
        """The weights, then each table."""
        return [
            Input.random(rng, shape, dtype=dtype) for shape in (self.indices.shape, *(batch + x for x in self.shapes))
        ]

    def tables(self, arrays):
        return embedding.Tables.from_arrays(list(arrays), feature_to_table=self.features)

    def request(self, weights=None):
        return embedding.Request(self.indices, self.offsets, weights, None if self.is_joined else self.sizes)

    def lookup(self, weights, *arrays, mode="sum"):
        """The library's result, in the form that `reference` gives."""
        return self.flat(embedding.lookup(self.tables(arrays), self.request(weights), mode=mode))

    def flat(self, result):
        return result if self.is_joined else jnp.concatenate([jax.lax.collapse(x, x.ndim - 2) for x in result], axis=-1)

    def matrices(self, mode):
        """For each feature, which indices each bag holds, and which row each index names."""
        bag = 0
        for table, size in zip(self.features, self.sizes, strict=True):
            height = self.shapes[table][0]
            holds, names = np.zeros((size, len(self.indices))), np.zeros((len(self.indices), height))
            for example in range(size):
                for position in range(self.offsets[bag], self.offsets[bag + 1]):
                    if 0 <= self.indices[position] < height:
                        holds[example, position] = names[position, self.indices[position]] = 1
                bag += 1
            yield (holds / np.maximum(holds.sum(1, keepdims=True), 1) if mode == "mean" else holds), names

    def reference(self, weights, *arrays, mode="sum"):
        parts = [
            (holds if weights is None else holds * weights[..., None, :]) @ names @ arrays[table]
            for table, (holds, names) in zip(self.features, self.matrices(mode), strict=True)
        ]
        return jnp.concatenate(parts, axis=-1) if self.is_joined else self.flat(parts)

    def cotangent(self, rng, dtype="float32"):
        """As the library takes it, and for each feature in float64."""
        widths = [self.shapes[table][1] for table in self.features]
        parts = [Input.random(rng, shape, dtype=dtype).values for shape in zip(self.sizes, widths, strict=True)]
        return np.concatenate(parts, axis=1) if self.is_joined else parts, [x.astype(np.float64) for x in parts]

    def gradients(self, weights, cotangents, mode="sum"):
        totals = [np.zeros(shape) for shape in self.shapes]
        for table, (holds, names), cotangent in zip(self.features, self.matrices(mode), cotangents, strict=True):
            scaled = holds if weights is None else holds * weights.astype(np.float64)
            totals[table] = totals[table] + (scaled @ names).T @ cotangent
        return totals

    def touched(self):
        """For each table, whether each row is in some bag."""
        used = [np.zeros(height, bool) for height, _ in self.shapes]
        for table, (_, names) in zip(self.features, self.matrices("sum"), strict=True):
            used[table] |= names.any(0)
        return used


def adagrad(table, state, gradient, lr, eps=1e-8):
    state = state + (gradient**2).mean(-1)
    return table - lr * gradient / (state[..., None] ** 0.5 + eps), state
