"""Log-probabilities and entropy side by side in one array, from jbs and from the dense reference."""

import jax
import jax.numpy as jnp

import jbs


def fused(logits, temperature, index, **options):
    """`[..., K + 1]`, with the entropy last."""
    return _joined(*jbs.log_probs_and_entropy(logits, index, temperature=temperature, dtype=jnp.float32, **options))


def reference(logits, temperature, index):
    is_possible = logits > -jnp.inf
    scaled = jnp.where(is_possible, logits, 0) / jnp.asarray(temperature)[..., None]
    log_probs = jax.nn.log_softmax(jnp.where(is_possible, scaled, -1e30))
    chosen = jax.nn.one_hot(index, logits.shape[-1], dtype=log_probs.dtype)  # all 0 outside the vocabulary
    picked = jnp.where(index < logits.shape[-1], (chosen * log_probs[..., None, :]).sum(-1), jnp.nan)
    return _joined(picked, -(jnp.exp(log_probs) * log_probs).sum(-1))


def _joined(log_probs, entropy):
    return jnp.concatenate([log_probs, jnp.broadcast_to(entropy[..., None], (*log_probs.shape[:-1], 1))], axis=-1)
