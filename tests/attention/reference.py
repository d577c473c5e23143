"""Attention written densely from its definition."""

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
