"""One step of the model, whose keys and values live in pools of pages."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from examples.llama.model import Config, Weights, after_attention, before_attention, head, rms_norm, rotation_at

# The keys and the values of each layer, both [pages, page size, key/value heads, head size].
type Pools = list[tuple[jax.Array, jax.Array]]


class Batch(NamedTuple):
    """The new tokens of several sequences, packed end to end. Only the values change from step to step."""

    tokens: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]: where each token is in its own sequence
    page_table: np.ndarray  # [slots, most pages]
    kv_lengths: np.ndarray  # [slots]: counts the new tokens too, and is 0 in an idle slot
    q_starts: np.ndarray | None  # [slots + 1]: the first row of each slot, or None if each has one row


def empty_pools(config: Config, pages: int, page_size: int, dtype: jnp.dtype) -> Pools:
    shape = (pages, page_size, config.kv_heads, config.head_size)
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.layers)]


def append_and_attend(pools: Any, q: jax.Array, k: jax.Array, v: jax.Array, batch: Batch) -> tuple[jax.Array, Any]:
    tables = batch.page_table, batch.kv_lengths, batch.q_starts
    k_pages, v_pages = jbs.append_to_pages(pools[0], k, *tables), jbs.append_to_pages(pools[1], v, *tables)
    return jbs.paged_attention(q, k_pages, v_pages, *tables), (k_pages, v_pages)


# Donating the pools lets `append_to_pages` write into them. Otherwise every call would copy them.
@functools.partial(jax.jit, static_argnames=("config", "attend"), donate_argnames="pools")
def layer(
    config: Config, w: Weights, pools: Any, x: jax.Array, batch: Batch, attend: Callable[..., Any]
) -> tuple[jax.Array, Any]:
    attended, pools = attend(pools, *before_attention(config, w, x, rotation_at(config, batch.positions)), batch)
    return after_attention(config, w, x, attended), pools


def forward(
    config: Config, weights: Weights, pools: Pools, batch: Batch, attend: Callable[..., Any] = append_and_attend
) -> tuple[jax.Array, Pools]:
    """Adds the batch to the pools. Returns the logits of each slot's last row, [slots, vocabulary], and the pools.

    The weights must be `unstacked`. A `scan` would copy each layer's, which takes longer than multiplying by them.
    """
    x, updated = weights["embedding"][batch.tokens], []
    for w, own_pools in zip(weights["layers"], pools, strict=True):
        x, own_pools = layer(config, w, own_pools, x, batch, attend)
        updated.append(own_pools)
    if batch.q_starts is not None:
        x = x[batch.q_starts[1:] - 1]  # A slot with no rows gets another's, and its result is ignored.
    x = rms_norm(x, weights["norm"], config.norm_epsilon)
    return jnp.einsum("si,vi->sv", x, head(config, weights), preferred_element_type=jnp.float32), updated


def sample(
    config: Config, weights: Weights, pools: Pools, batch: Batch, key: jax.Array, temperature: float
) -> tuple[jax.Array, jax.Array, Pools, jax.Array]:
    """Draws each slot's next token. A temperature of 0 takes the likeliest.

    Returns:
        The tokens, their log-probabilities, the pools, and the key for the next step. A log-probability is NaN if
        the logits are not finite. For the likeliest token it is that at a temperature of 1.
    """
    logits, pools = forward(config, weights, pools, batch)
    key, own_key = jax.random.split(key)
    tokens = jax.random.categorical(own_key, logits / temperature) if temperature else logits.argmax(-1)
    log_probs = jbs.selective_log_softmax(logits, tokens, temperature=temperature or 1.0)
    return tokens, jnp.where(jnp.isfinite(logits).all(-1), log_probs, jnp.nan), pools, key


# A GPU would idle between the calls of the layers. A CPU does not, and compiles one layer far sooner than all of them.
sample_in_one_call = jax.jit(sample, static_argnames=("config", "temperature"), donate_argnames="pools")
