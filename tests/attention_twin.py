"""Attention written densely from its definition, and a check of `jbs.attention` against it."""

import jax
import jax.numpy as jnp
import numpy as np
from reference import TOLERANCE, Input, check

import jbs


def dense_attention(
    q,
    k,
    v,
    visible=True,
    *,
    q_offset=0,
    scale=None,
    bias=0,
    alibi_slopes=None,
    softcap=None,
    sinks=None,
    relative=(),
    kept=1,
):
    """The output and the log-sum-exp. `kept` multiplies the weights, as dropout does."""
    k, v = (x.repeat(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = jnp.einsum("...tnh,...snh->...nts", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = (scores if softcap is None else softcap * jnp.tanh(scores / softcap)) + bias
    if alibi_slopes is not None:
        i = np.arange(q.shape[-3])[:, None] + np.asarray(q_offset)[..., None, None, None]
        scores -= alibi_slopes[..., None, None] * np.abs(i - np.arange(k.shape[-3]))
    for one in relative:
        rows = np.clip(one.q_positions[..., :, None] - one.kv_positions[..., None, :], one.low, one.high) - one.low
        q_valid, kv_valid = (np.ones(1, bool) if x is None else x for x in (one.q_valid, one.kv_valid))
        picked = (rows[..., None] == np.arange(one.table.shape[1])) & (q_valid[..., None] & kv_valid[..., None, :])[
            ..., None
        ]
        scores += jnp.einsum("...tnh,nrh,...tsr->...nts", q, one.table, picked)
    scores = jnp.where(visible, scores, -jnp.inf)
    sinks = jnp.broadcast_to(-jnp.inf if sinks is None else sinks[..., None, None], (*scores.shape[:-1], 1))
    scores = jnp.concatenate([scores, sinks], axis=-1)
    is_empty = (scores == -jnp.inf).all(-1, keepdims=True)
    scores = jnp.where(is_empty, 0, scores)
    weights = jnp.where(is_empty, 0, jax.nn.softmax(scores))[..., :-1] * kept
    lse = jnp.where(is_empty[..., 0], -jnp.inf, jax.nn.logsumexp(scores, -1))
    return jnp.einsum("...nts,...snh->...tnh", weights, v), lse.mT


def tokens(rng, shape, heads=(2, 1), sizes=(16, 16), batch=(), dtype="float32"):
    """`Input`s for q, k and v. `heads` is `(N, K)`, and `sizes` is `(H, Hv)`."""
    shapes = (shape[0], heads[0], sizes[0]), (shape[1], heads[1], sizes[0]), (shape[1], heads[1], sizes[1])
    return [Input.random(rng, batch + each, dtype=dtype) for each in shapes]


def check_rounded(fn, twin, q, *others, looseness=2, **options):
    """Allows for the rounding of the weights, and of the output that the gradients are made from.

    The gradient of a query with few keys can cancel to less than that. Its neighbours show the size of its terms.
    """
    tolerance = looseness * TOLERANCE[q.values.dtype.name]
    check(fn, twin, q, *others, tolerance=tolerance, floor=0.25, neighbours=3, **options)


def check_attention(qkv, mask=None, visible=True, *, learned=None, **options):
    """Checks the output and the gradients of q, k, v and of the `Input`s in the dict `learned`."""
    learned = learned or {}

    def ours(q, k, v, *values):
        return jbs.attention(q, k, v, mask, **dict(zip(learned, values, strict=True)), **options)

    def twin(q, k, v, *values):
        return dense_attention(q, k, v, visible, **dict(zip(learned, values, strict=True)), **options)[0]

    check_rounded(ours, twin, *qkv, *learned.values())


def probe(length, keys=None, mask=None, **options):
    """The mean index of the keys that each query sees."""
    keys = length if keys is None else keys
    v = jnp.arange(keys, dtype=jnp.float32).reshape(keys, 1, 1)
    return np.asarray(jbs.attention(jnp.zeros((length, 1, 1), "f"), jnp.ones_like(v), v, mask, **options)).ravel()
