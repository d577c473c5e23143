"""The Flax layers written densely from their definitions, and a way to call a layer on given parameters."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.support.reference import Input

EXPERT_PARAMS = "router", "gate", "up", "down"


def with_params(layer, **values):
    layer = nnx.clone(layer)
    for name, value in values.items():
        getattr(layer, name).set_value(value)
    return layer


def params_of(layer, names):
    return [Input(np.asarray(getattr(layer, name)[...])) for name in names]


def dense_moe(x, router, gate, up, down, top_k, normalize=True):
    """Every expert computes every token. Returns the output and the balance loss."""
    probabilities = jax.nn.softmax(x @ router)
    ranks = jnp.argsort(jnp.argsort(-probabilities, axis=-1, stable=True), axis=-1)
    weights = jnp.where(ranks < top_k, probabilities, 0)
    weights = weights / weights.sum(-1, keepdims=True) if normalize else weights
    hidden = jax.nn.silu(jnp.einsum("...d,edh->...eh", x, gate)) * jnp.einsum("...d,edh->...eh", x, up)
    shares, means = (y.reshape(-1, len(gate)).mean(0, dtype=x.dtype) for y in (ranks < top_k, probabilities))
    return jnp.einsum("...eh,ehd,...e->...d", hidden, down, weights), len(gate) * (shares / top_k * means).sum()
