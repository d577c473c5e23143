"""Attention written densely from its definition."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def dense_attention(
    q,
    k,
    v,
    visible=True,
    *,
    q_offset=0,
    q_positions=None,
    kv_positions=None,
    scale=None,
    bias=0,
    alibi_slopes=None,
    softcap=None,
    sinks=None,
    relative=(),
    score_mod=None,
    kept=1,
):
    """The output and the log-sum-exp. `kept` multiplies the weights, as dropout does."""
    k, v = (x.repeat(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = jnp.einsum("...tnh,...snh->...nts", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = (scores if softcap is None else softcap * jnp.tanh(scores / softcap)) + bias
    i = np.arange(q.shape[-3])[:, None] + np.asarray(q_offset)[..., None, None, None]
    i = i if q_positions is None else q_positions[..., None, :, None]
    j = np.arange(k.shape[-3]) if kv_positions is None else kv_positions[..., None, None, :]
    visible = visible & (j >= 0) & (q_positions is None or i >= 0)
    if alibi_slopes is not None:
        scores -= alibi_slopes[..., None, None] * abs(i - j)
    for one in relative:
        rows = np.clip(one.q_positions[..., :, None] - one.kv_positions[..., None, :], one.low, one.high) - one.low
        q_valid, kv_valid = (np.ones(1, bool) if x is None else x for x in (one.q_valid, one.kv_valid))
        picked = (rows[..., None] == np.arange(one.table.shape[1])) & (q_valid[..., None] & kv_valid[..., None, :])[
            ..., None
        ]
        scores += jnp.einsum("...tnh,nrh,...tsr->...nts", q, one.table, picked)
    if score_mod is not None:
        *batch, heads, _, _ = scores.shape
        b, h = np.arange(math.prod(batch)).reshape(*batch, 1, 1, 1), np.arange(heads)[:, None, None]
        places = (jnp.broadcast_to(x, scores.shape).astype(jnp.int32).ravel() for x in (b, h, i, j))
        scores = jax.vmap(score_mod)(scores.ravel(), *places).reshape(scores.shape).astype(scores.dtype)
    scores = jnp.where(visible, scores, -jnp.inf)
    sinks = jnp.broadcast_to(-jnp.inf if sinks is None else sinks[..., None, None], (*scores.shape[:-1], 1))
    scores = jnp.concatenate([scores, sinks], axis=-1)
    is_empty = (scores == -jnp.inf).all(-1, keepdims=True)
    scores = jnp.where(is_empty, 0, scores)
    weights = jnp.where(is_empty, 0, jax.nn.softmax(scores))[..., :-1] * kept
    lse = jnp.where(is_empty[..., 0], -jnp.inf, jax.nn.logsumexp(scores, -1))
    return jnp.einsum("...nts,...snh->...tnh", weights, v), lse.mT
