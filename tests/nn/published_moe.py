"""The MoE layers of three published models in plain JAX, each with the weights in a layout like its own.

Tokens are `[T, D]`. Each token's experts are gathered, so nothing here resembles jbs's sorting and grouped products.
"""

import jax
import jax.numpy as jnp


def best(scores, count):
    return jnp.argsort(-scores, axis=-1, stable=True)[..., :count]


def gated_mlp(x, gate, up, down):
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def routed(x, experts, weights, expert, *params):
    """The weighted sum of `expert(token, *its params)`."""

    def of_token(token, experts, weights):
        return weights @ jax.vmap(lambda number: expert(token, *(param[number] for param in params)))(experts)

    return jax.vmap(of_token)(x, experts, weights)


def balance_loss(experts, probabilities):
    """The sum over the experts of their load, where an even load is 1, times their mean probability."""
    count = probabilities.shape[-1]
    loads = jnp.bincount(experts.ravel(), length=count) * count / experts.size
    return loads @ probabilities.mean(0)


def qwen3(x, router, gate, up, down, *, top_k):
    """A softmax over all the experts, of which the best are kept and scaled to sum to 1."""
    probabilities = jax.nn.softmax(x @ router)
    experts = best(probabilities, top_k)
    weights = jnp.take_along_axis(probabilities, experts, -1)
    outputs = routed(x, experts, weights / weights.sum(-1, keepdims=True), gated_mlp, gate, up, down)
    return outputs, balance_loss(experts, probabilities)


def deepseek_v3_routing(x, router, bias, *, top_k, num_groups, top_groups, routed_scale):
    """Sigmoid scores. The bias decides which groups and experts are chosen, but is no part of their weights."""
    scores = jax.nn.sigmoid(x @ router)
    by_group = (scores + bias).reshape(len(x), num_groups, -1)
    groups = best(jnp.sort(by_group, -1)[..., -2:].sum(-1), top_groups)
    is_open = (groups[..., None] == jnp.arange(num_groups)).any(-2)
    experts = best(jnp.where(is_open[..., None], by_group, -jnp.inf).reshape(scores.shape), top_k)
    weights = jnp.take_along_axis(scores, experts, -1)
    balance = balance_loss(experts, scores / scores.sum(-1, keepdims=True))
    return experts, routed_scale * weights / weights.sum(-1, keepdims=True), balance


def deepseek_v3(x, router, gate, up, down, *shared, bias, **options):
    experts, weights, balance = deepseek_v3_routing(x, router, bias, **options)
    return gated_mlp(x, *shared) + routed(x, experts, weights, gated_mlp, gate, up, down), balance


def gpt_oss(x, router, router_bias, gate_up, gate_up_bias, down, down_bias, *, top_k):
    """A softmax over only the best logits. The columns of the gate and of `up` alternate, and both are clamped."""

    def expert(token, gate_up, gate_up_bias, down, down_bias):
        both = token @ gate_up + gate_up_bias
        gate, up = jnp.minimum(both[::2], 7), jnp.clip(both[1::2], -7, 7)
        return ((up + 1) * gate * jax.nn.sigmoid(1.702 * gate)) @ down + down_bias

    logits = x @ router + router_bias
    experts = best(logits, top_k)
    weights = jax.nn.softmax(jnp.take_along_axis(logits, experts, -1))
    outputs = routed(x, experts, weights, expert, gate_up, gate_up_bias, down, down_bias)
    return outputs, balance_loss(experts, jax.nn.softmax(logits))
