"""A byte-level transformer with sliding-window attention and block-sparse MLP weights, and its dense baseline."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import jbs

type Params = dict[str, Any]

VOCABULARY = 256


@dataclasses.dataclass(frozen=True)
class Model:
    """The sizes of a model. With `dense=True` and parameters from `densified`, it uses masked dense operations."""

    layers: int
    width: int
    heads: int
    context: int
    block: int
    look_back: int  # the tokens that a query sees before its own
    density: float  # of the feed-forward weights
    dtype: Any
    dense: bool = False

    def init(self, key: jax.Array) -> Params:
        keys = iter(jax.random.split(key, 8))

        def matrix(*shape: int, gain: float = 1.0) -> jax.Array:
            return jax.random.normal(next(keys), shape) * gain / shape[-2] ** 0.5

        def sparse(rows: int, columns: int, gain: float = 1.0) -> jbs.BlockSparse:
            """A weight for each layer. The layers share a static layout, so that `scan` can slice them."""
            layout = jbs.layouts.random(next(keys), (rows, columns), self.block, self.density)
            return jbs.to_sparse(matrix(self.layers, rows, columns, gain=gain / self.density**0.5), layout)

        width = self.width
        layers = {
            "qkv": matrix(self.layers, width, 3 * width),
            "mix": matrix(self.layers, width, width, gain=0.2),
            "up": sparse(width, 4 * width),
            "down": sparse(4 * width, width, 0.2),
        }
        embed, read = matrix(VOCABULARY, width, gain=8.0), matrix(width, VOCABULARY, gain=0.1)
        return {"embed": embed, "layers": layers, "read": read}

    def loss(self, params: Params, text: jax.Array) -> jax.Array:
        """The mean cross-entropy, in nats, of each byte of `[batch, context + 1]` given those before it."""
        params = jax.tree.map(lambda weight: weight.astype(self.dtype), params)
        x = jax.nn.one_hot(text[:, :-1], VOCABULARY, dtype=self.dtype) @ params["embed"]
        x, _ = jax.lax.scan(self._layer, x, params["layers"])
        return self._cross_entropy(_rms_norm(x), params["read"], text[:, 1:])

    def _layer(self, x: jax.Array, layer: Params) -> tuple[jax.Array, None]:
        x += self._attention(_rms_norm(x) @ layer["qkv"]) @ layer["mix"]
        return x + jax.nn.gelu(_rms_norm(x) @ layer["up"]) @ layer["down"], None

    def _cross_entropy(self, hidden: jax.Array, weight: jax.Array, targets: jax.Array) -> jax.Array:
        if self.dense:
            log_probs = jax.nn.log_softmax((hidden @ weight).astype(jnp.float32))
            return -jnp.take_along_axis(log_probs, targets[..., None].astype(jnp.int32), axis=-1).mean()
        return jbs.linear_cross_entropy(hidden, weight, targets)

    def _attention(self, qkv: jax.Array) -> jax.Array:
        q, k, v = jnp.unstack(qkv.reshape((len(qkv), self.context, 3, self.heads, -1)), axis=2)
        q, k = _rope(q), _rope(k)
        if self.dense:
            out = jax.nn.dot_product_attention(q, k, v, local_window_size=(self.look_back, 0))
        else:
            out = jbs.attention(q, k, v, jbs.masks.window(self.look_back))
        return jax.lax.collapse(out, 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Masked:
    """A dense weight that is multiplied by its layout's mask wherever it is used."""

    weight: jax.Array
    layout: jbs.Layout

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        rows, columns = self.layout.block
        mask = jnp.asarray(self.layout.to_mask()).repeat(rows, 0).repeat(columns, 1)
        return x @ jnp.where(mask, self.weight, 0)


def densified(params: Params) -> Params:
    """The parameters of the dense baseline."""

    def is_sparse(value: Any) -> bool:
        return isinstance(value, jbs.BlockSparse)

    return jax.tree.map(lambda x: Masked(jbs.to_dense(x), x.layout) if is_sparse(x) else x, params, is_leaf=is_sparse)


def _rms_norm(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _rope(x: jax.Array) -> jax.Array:
    """Rotary position embedding of `[batch, context, heads, size]`."""
    frequencies = jnp.geomspace(1, 1e-3, x.shape[-1] // 2, dtype=jnp.float32)
    angles = jnp.outer(jnp.arange(x.shape[1], dtype=jnp.float32), frequencies)[None, :, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
