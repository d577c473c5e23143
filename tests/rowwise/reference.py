"""Softmax written densely from its definition. The other row operations are compared with `jax.numpy`."""

import jax.numpy as jnp


def dense_softmax(x, visible):
    """Softmax over the visible entries, with zeros in a row that has none."""
    scores = jnp.where(visible, x, -1e300)
    weights = jnp.where(visible, jnp.exp(scores - scores.max(-1, keepdims=True, initial=-1e300)), 0)
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)
