"""A mixture of experts from its definition: every expert computes every token."""

import jax
import jax.numpy as jnp


def dense_moe(x, experts, weights, gate, up, down, *, activation=None, biases=None):
    def layer(inputs, matrices, bias):
        return jnp.einsum("...ei,eio->...eo", inputs, matrices) + (0 if bias is None else bias)

    gate_bias, up_bias, down_bias = biases or (None,) * 3
    is_named = experts[..., None] == jnp.arange(len(up))  # [..., k, E]
    is_used = is_named.any(-2)[..., None]
    copies = jnp.where(is_used, x[..., None, :], 0)
    if gate is None:
        hidden = (activation or jax.nn.silu)(layer(copies, up, up_bias))
    else:
        hidden = (activation or swiglu)(layer(copies, gate, gate_bias), layer(copies, up, up_bias))
    shares = jnp.where(is_named, weights[..., None], 0).sum(-2)[..., None]
    return jnp.where(is_used, shares * layer(hidden, down, down_bias), 0).sum(-2)


def swiglu(g, u):
    return g * jax.nn.sigmoid(g) * u
