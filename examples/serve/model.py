"""One step of a Llama-style model, whose keys and values live in pools of pages."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jbs

# "embedding", "norm", "layers" and, unless it is tied to the embedding, "head". The layers' arrays are stacked.
type Weights = dict[str, Any]
# The keys and the values of all layers, each [layers * pages, page size, key/value heads, head size].
type Pools = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    tied: bool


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


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("ti,oi->to", x, weight)


def rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + epsilon)).astype(x.dtype) * gain[None]


def rope(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def forward(config: Config, weights: Weights, pools: Pools, batch: Batch) -> tuple[jax.Array, Pools]:
    """Adds the batch to the pools. Returns the logits of each slot's last row, [slots, vocabulary], and the pools."""
    rows, pages = len(batch.tokens), len(pools[0]) // config.layers
    angles = jnp.outer(batch.positions.astype(jnp.float32), jnp.array(config.rope_frequencies, jnp.float32))
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]

    def layer(carry: tuple[jax.Array, Pools], scanned: tuple[jax.Array, Weights]) -> tuple[Any, None]:
        (x, (k_pages, v_pages)), (index, w) = carry, scanned
        h = rms_norm(x, w["attention_norm"], config.norm_epsilon)
        q, k, v = (linear(h, w[name]).reshape(rows, -1, config.head_size) for name in "qkv")
        q, k = rope(q, cos, sin), rope(k, cos, sin)

        # Slicing a layer's pages out of the pools could copy them, so the table is shifted to those pages instead.
        page_table = batch.page_table + index * pages
        k_pages = jbs.append_to_pages(k_pages, k, page_table, batch.kv_lengths, batch.q_starts)
        v_pages = jbs.append_to_pages(v_pages, v, page_table, batch.kv_lengths, batch.q_starts)
        attended = jbs.paged_attention(q, k_pages, v_pages, page_table, batch.kv_lengths, batch.q_starts)
        x += linear(attended.reshape(rows, -1), w["out"])

        h = rms_norm(x, w["mlp_norm"], config.norm_epsilon)
        x += linear(jax.nn.silu(linear(h, w["gate"])) * linear(h, w["up"]), w["down"])
        return (x, (k_pages, v_pages)), None

    x = weights["embedding"][batch.tokens]
    (x, pools), _ = jax.lax.scan(layer, (x, pools), (jnp.arange(config.layers, dtype=jnp.int32), weights["layers"]))
    if batch.q_starts is not None:
        x = x[batch.q_starts[1:] - 1]  # A slot with no rows gets another's, and its result is ignored.
    x = rms_norm(x, weights["norm"], config.norm_epsilon)
    head = weights["embedding" if config.tied else "head"]
    return jnp.einsum("si,vi->sv", x, head, preferred_element_type=jnp.float32), pools


# Donating the pools lets `append_to_pages` write into them. Otherwise every step would copy them.
@functools.partial(jax.jit, static_argnames="config", donate_argnames="pools")
def greedy_step(config: Config, weights: Weights, pools: Pools, batch: Batch) -> tuple[jax.Array, Pools]:
    """Returns each slot's likeliest next token, or -1 if its logits are not finite, and the pools."""
    logits, pools = forward(config, weights, pools, batch)
    return jnp.where(jnp.isfinite(logits).all(-1), logits.argmax(-1), -1), pools
