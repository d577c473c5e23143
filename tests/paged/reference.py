"""Random batches in a paged cache, and their attention in float64, one dense sequence at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from tests.support.reference import TOLERANCE, assert_close


@dataclasses.dataclass
class Batch:
    """The arguments of `paged_attention`, and each sequence's keys and values as they were before paging."""

    q: np.ndarray
    k_pages: np.ndarray
    v_pages: np.ndarray | None
    table: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray | None
    keys: list
    values: list

    @classmethod
    def random(
        cls,
        rng,
        lengths,
        counts=None,
        *,
        page=16,
        heads=(4, 2),
        size=16,
        value_size=None,
        latent=False,
        dtype="float32",
        cached=None,
        padding=0,
        unused=np.nan,
    ):
        """`counts` are the numbers of new tokens. Unused slots and rows hold `unused`, and unused entries garbage."""
        value_size, cached = value_size or size, jnp.dtype(cached or dtype)
        needed = [-(-n // page) for n in lengths]
        free = iter(rng.permutation(sum(needed) + 2))
        table = rng.choice([-1, 0, 2**31 - 1, -(2**31)], (len(lengths), max(needed, default=0) + 1)).astype(np.int32)
        for row, count in zip(table, needed, strict=True):
            row[:count] = [next(free) for _ in range(count)]

        def cache(width):
            dense = [rng.standard_normal((n, heads[1], width), np.float32).astype(cached) for n in lengths]
            pool = np.full((sum(needed) + 2, page, heads[1], width), unused, np.float32).astype(cached)
            for row, x in zip(table, dense, strict=True):
                pool[row[np.arange(len(x)) // page], np.arange(len(x)) % page] = x
            return pool, dense

        k_pages, keys = cache(size)
        v_pages, values = (None, [x[..., :value_size] for x in keys]) if latent else cache(value_size)
        starts = None if counts is None else np.cumsum([0, *counts], dtype=np.int32)
        q = rng.standard_normal((len(lengths) if counts is None else sum(counts), heads[0], size), np.float32)
        q = np.pad(q, [(0, padding), (0, 0), (0, 0)], constant_values=unused).astype(jnp.dtype(dtype))
        return cls(q, k_pages, v_pages, table, np.array(lengths, np.int32), starts, keys, values)

    @property
    def arguments(self):
        return self.q, self.k_pages, self.v_pages, self.table, self.lengths, self.starts

    def rows(self, sequence):
        return slice(sequence, sequence + 1) if self.starts is None else slice(*self.starts[sequence : sequence + 2])

    def attend(self, transform=jax.jit, **options):
        if self.v_pages is None:
            options["value_size"] = self.values[0].shape[-1]
        return transform(lambda *x: jbs.paged_attention(*x, return_lse=True, **options))(*self.arguments)

    def expected(self, visible=None, **options):
        """The output and the log-sum-exp. `visible(b, h, i, j)` is given arrays that broadcast to `[N, T, S]`."""
        out = np.zeros((*self.q.shape[:2], self.values[0].shape[-1]))
        lse = np.full(self.q.shape[:2], -np.inf)
        for b, (k, v) in enumerate(zip(self.keys, self.values, strict=True)):
            if len(k) and len(q := self.q[self.rows(b)]):
                wide = (x.astype(np.float64) for x in (q, k, v))
                out[self.rows(b)], lse[self.rows(b)] = _dense(*wide, b, visible, **options)
        return out, lse


def _dense(
    q,
    k,
    v,
    b,
    visible,
    *,
    is_causal=True,
    scale=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    score_mod=None,
    k_scale=1,
    v_scale=1,
):
    group = q.shape[1] // k.shape[1]
    k, v = ((x * np.reshape(factor, (-1, 1))).repeat(group, 1) for x, factor in ((k, k_scale), (v, v_scale)))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * (q.shape[-1] ** -0.5 if scale is None else scale)
    h, i, j = np.ogrid[: q.shape[1], len(k) - len(q) : len(k), : len(k)]
    scores = scores if softcap is None else softcap * np.tanh(scores / softcap)
    scores = scores if alibi_slopes is None else scores - np.asarray(alibi_slopes)[h] * abs(i - j)
    scores = scores if score_mod is None else score_mod(scores, b, h, i, j)
    scores = np.where(((j <= i) | (not is_causal)) & (visible is None or visible(b, h, i, j)), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, -1, keepdims=True)
    lse = lse if sinks is None else np.logaddexp(lse, np.asarray(sinks, np.float64)[h])
    weights = np.exp(scores - np.where(lse == -np.inf, 0, lse))
    return (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2), lse[..., 0].T


def assert_matches(actual, expected, rows=...):
    """The weights are rounded to the dtype, and then the output is."""
    out, lse = (np.asarray(x)[rows] for x in actual)
    assert_close(out, expected[0][rows], 2 * TOLERANCE[out.dtype.name])
    np.testing.assert_allclose(lse, expected[1][rows], rtol=1e-5, atol=1e-4 if out.dtype == np.float32 else 2e-2)


def check(batch, mask=None, visible=None, transform=jax.jit, ours=None, **options):
    """`ours` has the options that jbs takes in another form than the reference does."""
    actual = batch.attend(transform, mask=mask, **options | (ours or {}))
    assert actual[0].dtype == batch.q.dtype
    assert_matches(actual, batch.expected(visible, **options))
