"""One step of the model, whose keys and values live in pools of pages."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from examples.llama.model import Config, Weights, after_attention, before_attention, head, rms_norm, rotation_at

# The keys and the values of all layers, each [layers * pages, page size, key/value heads, head size].
type Pools = tuple[jax.Array, jax.Array]


class Batch(NamedTuple):
    """The new tokens of several sequences, packed end to end. Only the values change from step to step."""

    tokens: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]: where each token is in its own sequence
    page_table: np.ndarray  # [slots, most pages]
    kv_lengths: np.ndarray  # [slots]: counts the new tokens too, and is 0 in an idle slot
    q_starts: np.ndarray | None  # [slots + 1]: the first row of each slot, or None if each has one row


def empty_pools(config: Config, pages: int, page_size: int, dtype: jnp.dtype) -> Pools:
    shape = (config.layers * pages, page_size, config.kv_heads, config.head_size)
    return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)


def forward(config: Config, weights: Weights, pools: Pools, batch: Batch) -> tuple[jax.Array, Pools]:
    """Adds the batch to the pools. Returns the logits of each slot's last row, [slots, vocabulary], and the pools."""
    pages, rotation = len(pools[0]) // config.layers, rotation_at(config, batch.positions)

    def layer(carry: tuple[jax.Array, Pools], scanned: tuple[jax.Array, Weights]) -> tuple[Any, None]:
        (x, (k_pages, v_pages)), (index, w) = carry, scanned
        q, k, v = before_attention(config, w, x, rotation)
        # Slicing a layer's pages out of the pools could copy them, so the table is shifted to those pages instead.
        page_table = batch.page_table + index * pages
        k_pages = jbs.append_to_pages(k_pages, k, page_table, batch.kv_lengths, batch.q_starts)
        v_pages = jbs.append_to_pages(v_pages, v, page_table, batch.kv_lengths, batch.q_starts)
        attended = jbs.paged_attention(q, k_pages, v_pages, page_table, batch.kv_lengths, batch.q_starts)
        return (after_attention(config, w, x, attended), (k_pages, v_pages)), None

    x = weights["embedding"][batch.tokens]
    (x, pools), _ = jax.lax.scan(layer, (x, pools), (jnp.arange(config.layers, dtype=jnp.int32), weights["layers"]))
    if batch.q_starts is not None:
        x = x[batch.q_starts[1:] - 1]  # A slot with no rows gets another's, and its result is ignored.
    x = rms_norm(x, weights["norm"], config.norm_epsilon)
    return jnp.einsum("si,vi->sv", x, head(config, weights), preferred_element_type=jnp.float32), pools


# Donating the pools lets `append_to_pages` write into them. Otherwise every step would copy them.
@functools.partial(jax.jit, static_argnames=("config", "temperature"), donate_argnames="pools")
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
