"""The parts of a Llama-style model around its attention. Tokens lie in one row, without a batch axis."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# "embedding", "norm", "layers" and, unless it is tied to the embedding, "head". The layers' arrays are stacked, for
# a `scan`, unless `unstacked` has made a list of them.
type Weights = dict[str, Any]
# The cosines and sines of the rotary position embedding (RoPE), each [tokens, 1, head size / 2].
type Rotation = tuple[jax.Array, jax.Array]
type FeedForward = Callable[[Weights, jax.Array], jax.Array]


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


def layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The weights of one layer. A matrix is [outputs, inputs]."""
    width, q_width, kv_width = config.width, config.heads * config.head_size, config.kv_heads * config.head_size
    return {
        "attention_norm": (width,),
        "q": (q_width, width),
        "k": (kv_width, width),
        "v": (kv_width, width),
        "out": (width, q_width),
        "mlp_norm": (width,),
        "gate": (config.mlp_width, width),
        "up": (config.mlp_width, width),
        "down": (width, config.mlp_width),
    }


def cast(weights: Weights, dtype: jnp.dtype) -> Weights:
    return jax.tree.map(lambda x: x.astype(dtype), weights)


def unstacked(weights: Weights) -> Weights:
    names, stacks = zip(*weights["layers"].items(), strict=True)
    layers = zip(*map(jnp.unstack, stacks), strict=True)
    return weights | {"layers": [dict(zip(names, layer, strict=True)) for layer in layers]}


def head(config: Config, weights: Weights) -> jax.Array:
    """The output layer's matrix, [vocabulary, width]."""
    return weights["embedding" if config.tied else "head"]


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("ti,oi->to", x, weight)


def rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + epsilon)
    return (normed * jnp.broadcast_to(gain.astype(jnp.float32), x.shape)).astype(x.dtype)


def rotation_at(config: Config, positions: jax.typing.ArrayLike) -> Rotation:
    angles = jnp.outer(jnp.asarray(positions, jnp.float32), jnp.array(config.rope_frequencies, jnp.float32))
    return jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]


def rope(x: jax.Array, rotation: Rotation) -> jax.Array:
    (a, b), (cos, sin) = jnp.split(x.astype(jnp.float32), 2, axis=-1), rotation
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def mlp(w: Weights, x: jax.Array) -> jax.Array:
    return linear(jax.nn.silu(linear(x, w["gate"])) * linear(x, w["up"]), w["down"])


def before_attention(config: Config, w: Weights, x: jax.Array, rotation: Rotation) -> tuple[jax.Array, ...]:
    """A layer's queries, keys and values, each [tokens, heads, head size]."""
    h = rms_norm(x, w["attention_norm"], config.norm_epsilon)
    q, k, v = (linear(h, w[name]).reshape(len(x), -1, config.head_size) for name in "qkv")
    return rope(q, rotation), rope(k, rotation), v


def after_attention(
    config: Config, w: Weights, x: jax.Array, attended: jax.Array, feed_forward: FeedForward = mlp
) -> jax.Array:
    """The layer's output."""
    x += linear(attended.reshape(len(x), -1), w["out"])
    return x + feed_forward(w, rms_norm(x, w["mlp_norm"], config.norm_epsilon))
