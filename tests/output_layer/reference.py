"""The output layer from its definition, with all the logits at once."""

import jax
import jax.numpy as jnp

BANNED = -1e30  # stands in for -inf, whose product with a probability of 0 is NaN


def dense_logits(hidden, weight, labels, transpose_weight, bias, softcap, temperature=1.0):
    logits = jnp.where(labels[..., None] >= 0, hidden, 0) @ (weight.mT if transpose_weight else weight)
    is_banned = False if bias is None else bias == -jnp.inf
    logits = logits if bias is None else logits + jnp.where(is_banned, 0, bias)
    logits = logits if softcap is None else softcap * jnp.tanh(logits / softcap)
    return jnp.where(is_banned, BANNED, logits / jnp.asarray(temperature)[..., None])


def picked(values, labels):
    """0 for a label outside the vocabulary."""
    return jnp.where(labels[..., None] == jnp.arange(values.shape[-1]), values, 0).sum(-1)


def dense_log_probs(
    hidden, weight, index, *, transpose_weight=False, bias=None, temperature=1.0, softcap=None, return_entropy=False
):
    every = jax.nn.log_softmax(dense_logits(hidden, weight, index, transpose_weight, bias, softcap, temperature))
    log_probs = jnp.where(index < every.shape[-1], picked(every, index), jnp.nan)
    entropy = jnp.where(index >= 0, -(jnp.exp(every) * every).sum(-1), 0)
    return (log_probs, entropy) if return_entropy else log_probs


def dense_cross_entropy(
    hidden,
    weight,
    labels,
    *,
    transpose_weight=False,
    bias=None,
    softcap=None,
    weights=None,
    label_smoothing=0.0,
    z_loss=0.0,
):
    logits = dense_logits(hidden, weight, labels, transpose_weight, bias, softcap)
    classes, lse = logits.shape[-1], jax.nn.logsumexp(logits, -1)
    losses = lse - (1 - label_smoothing) * picked(logits, labels) - label_smoothing * logits.mean(-1) + z_loss * lse**2
    weights = jnp.where(labels >= 0, 1.0 if weights is None else weights, 0)
    total = weights.sum()
    mean = (weights * jnp.where(labels < classes, losses, 0)).sum() / jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, mean) + jnp.where((labels >= classes).any(), jnp.nan, 0)
