"""Every kind of mask, with a NumPy reference that is written from its definition."""

import dataclasses
import operator

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from jbs import masks
from tests.support.reference import Pattern


@dataclasses.dataclass
class RandomMasks:
    """Makes random masks of one size. Each method returns the mask and `[..., heads or 1, T, S]` booleans."""

    rng: np.random.Generator
    shape: tuple[int, int]
    batch: tuple[int, ...] = ()
    heads: int = 1
    q_offset: object = 0
    q_positions: object = None
    kv_positions: object = None

    def __post_init__(self):
        self.rows, self.columns = np.arange(self.shape[0])[:, None], np.arange(self.shape[1])
        self.i = (
            self.rows + _per_matrix(self.q_offset) if self.q_positions is None else self.q_positions[..., None, :, None]
        )
        self.j = self.columns if self.kv_positions is None else self.kv_positions[..., None, None, :]

    def __call__(self, recipe):
        """A recipe is a method's name, `(recipe, "&" or "|", recipe)` or `("~", recipe)`."""
        if isinstance(recipe, str):
            mask, dense = getattr(self, recipe)()
            return mask, np.broadcast_to(dense, dense.shape[:-2] + self.shape)
        if recipe[0] == "~":
            mask, dense = self(recipe[1])
            return ~mask, ~dense
        combine = {"&": operator.and_, "|": operator.or_}[recipe[1]]
        (a, dense_a), (b, dense_b) = self(recipe[0]), self(recipe[2])
        return combine(a if isinstance(a, masks.Mask) else masks.from_fn(_always) & a, b), combine(dense_a, dense_b)

    def _up_to(self, most):
        return self.rng.integers(most // 3, most + 2, self.batch, np.int32)

    def causal(self):
        return masks.causal(), self.j <= self.i

    def window(self):
        left, right = (int(self.rng.integers(0, size // 2 + 1)) for size in (self.shape[1], 20))
        return masks.window(left, right), (self.i - left <= self.j) & (self.j <= self.i + right)

    def open_window(self):
        left = self._up_to(self.shape[1] // 2)
        return masks.window(left, None), self.i - _per_matrix(left) <= self.j

    def _segments(self, q_ids, kv_ids):
        same = (q_ids[..., None, :, None] == kv_ids[..., None, None, :]) & (q_ids[..., None, :, None] >= 0)
        return masks.segments(q_ids, None if kv_ids is q_ids else kv_ids), same

    def documents(self):
        """Runs of ids that do not ascend, one of them padding."""
        runs = (self.rng.random((*self.batch, max(self.shape))) < 3 / max(self.shape)).cumsum(-1)
        ids = np.array([5, 2**31 - 1, -1, 0, 9, 77, 3], np.int32)[runs % 7]
        q_ids = ids[..., : self.shape[0]]
        return self._segments(q_ids, q_ids if self.shape[0] == self.shape[1] else ids[..., : self.shape[1]])

    def mixed_ids(self):
        return self._segments(*(self.rng.integers(-2, 4, (*self.batch, size), np.int32) for size in self.shape))

    def lengths(self):
        q, kv = map(self._up_to, self.shape)
        return masks.lengths(q, kv), (self.rows < _per_matrix(q)) & (self.columns < _per_matrix(kv))

    def prefix(self):
        n = self._up_to(self.shape[1] // 2)
        return masks.prefix(n), self.j < _per_matrix(n)

    def tokens(self):
        q, kv = (self.rng.random((*self.batch, size)) < 2 / max(size, 1) for size in self.shape)
        return masks.tokens(q, kv), q[..., None, :, None] | kv[..., None, None, :]

    def _blocks(self, batch, block, dynamic):
        pattern = Pattern.random(self.rng, batch + self.shape, block, 0.5, dynamic)
        return masks.blocks(pattern.layout), pattern.entries

    def blocks(self):
        return self._blocks((), 32, False)

    def head_blocks(self):
        return self._blocks((self.heads,), (32, 16), False)

    def dynamic_blocks(self):
        return self._blocks((*self.batch, 1), (16, 64), True)

    def function(self):
        periods = self._up_to(60) + 1
        return masks.from_fn(_striped, periods), (self.i - self.j) % _per_matrix(periods) * 3 < _per_matrix(periods)

    def ranges(self):
        """Mostly a band, with a few queries that look elsewhere or nowhere."""
        (queries, keys), size = self.shape, (*self.batch, self.shape[0])
        start = np.arange(queries) * keys // max(queries, 1) - self.rng.integers(keys // 3, keys // 2 + 1, size)
        start = np.where(self.rng.random(size) < 2 / max(queries, 1), self.rng.integers(-5, keys + 5, size), start)
        stop = start + np.where(self.rng.random(size) < 2 / max(queries, 1), -1, keys // 2)
        return masks.ranges(start, stop), (start[..., None, :, None] <= self.j) & (self.j < stop[..., None, :, None])

    def mod(self):
        period, shifts = int(self.rng.integers(40, 300)), self.rng.integers(0, 50, 7, np.int32)

        def holds(i, j, shifts):
            return (i - j + shifts[j // 64 % 7]) % period * 2 < period

        return masks.from_mod(lambda b, h, i, j: holds(i, j, jnp.asarray(shifts))), holds(self.i, self.j, shifts)

    def static_mod(self):
        width = int(self.rng.integers(20, 90))
        return masks.from_mod(lambda b, h, i, j: i // width >= j // width), self.i // width >= self.j // width

    def array(self):
        dense = Pattern.random(self.rng, (*self.batch, self.heads, *self.shape)).entries
        dense = dense & (self.rng.random(dense.shape) < 0.7)
        return dense, dense

    def key_padding(self):
        dense = self.columns < self._up_to(self.shape[1])[..., None, None, None]
        return dense, dense


def _per_matrix(values):
    return np.asarray(values)[..., None, None, None]


def _always(i, j):
    return j >= 0


def _striped(i, j, periods):
    return (i - j)[(None,) * periods.ndim] % periods[..., None, None] * 3 < periods[..., None, None]


KINDS = [name for name in vars(RandomMasks) if name[0] != "_" and callable(getattr(RandomMasks, name))]
COMBINED = [
    ("causal", "&", "documents"),
    ("causal", "|", "prefix"),
    ("window", "|", "tokens"),
    (("window", "|", "blocks"), "&", "lengths"),
    ("dynamic_blocks", "|", "head_blocks"),
    (("causal", "&", "blocks"), "&", "dynamic_blocks"),
    (("function", "|", "window"), "&", "array"),
    (("ranges", "|", "prefix"), "&", "mod"),
    ("causal", "&", ("~", ("blocks", "|", ("ranges", "&", ("~", "documents"))))),
]


def recipes(leaves):
    def combined(parts):
        return st.tuples(parts, st.sampled_from("&|"), parts) | st.tuples(st.just("~"), parts)

    return st.recursive(st.sampled_from(KINDS), combined, max_leaves=leaves)


def name_of(recipe):
    return recipe if isinstance(recipe, str) else f"({' '.join(map(name_of, recipe))})"


def by_block(dense, block, reduce, outside):
    edges = [(0, 0)] * (dense.ndim - 2) + [
        (0, -size % step) for size, step in zip(dense.shape[-2:], block, strict=True)
    ]
    padded = np.pad(dense, edges, constant_values=outside)
    return reduce(padded.reshape((*dense.shape[:-2], -1, block[0], padded.shape[-1] // block[1], block[1])), (-3, -1))


def random_positions(rng, shape, batch, order):
    """The two arguments. The queries are the newest tokens, and unless positions ascend, some slots are unused."""
    q, kv = (
        np.broadcast_to(np.arange(max(shape) - size, max(shape), dtype=np.int32), (*batch, size)) for size in shape
    )
    if order == "ring":
        kv = np.roll(np.where(kv < 5, -1, kv), shape[1] // 3, -1)
    if order == "shuffled":
        q, kv = (np.where(rng.random(x.shape) < 0.1, -2, rng.permuted(x, axis=-1)) for x in (q, kv))
    return {"q_positions": q, "kv_positions": kv}
