"""`jbs.attention` in the form that Flax's multi-head attention calls."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.nnx.nn.dtypes import promote_dtype

from jbs.masks.mask import Mask, MaskLike, as_mask
from jbs.ops.attention.api import attention
from jbs.sparse.layout import Layout


def attention_fn(mask: MaskLike | None = None) -> Callable[..., jax.Array]:
    """Returns an `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    A query sees a key only if both `mask` and the mask passed to the layer's call allow it. The call's mask may be
    Flax's array of 0 and 1 or, unless the layer is decoding, a jbs mask. In a call with a single query and a mask
    array, as in decoding, the query's position is taken to be that of the last key which the array lets it see.

    Args:
        mask: The mask that every call shares, such as a sliding window. Pass a mask whose data changes, such as
            document boundaries, to the layer's call instead.

    Example:
        >>> attend = jbs.nn.attention_fn(jbs.masks.window(7))
        >>> layer = nnx.MultiHeadAttention(2, 32, attention_fn=attend, decode=False, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 40, 32)), mask=jbs.masks.segments(jnp.arange(40) // 25)).shape
        (1, 40, 32)
    """
    shared_mask = None if mask is None else as_mask("mask", mask)

    # Linen passes only the keywords that are named here.
    def attend(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: Any = None,
        mask: Any = None,
        broadcast_dropout: bool = True,
        dropout_rng: jax.Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,
        module: Any = None,
        is_causal: bool = False,
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
    ) -> jax.Array:
        if module is not None:
            raise ValueError("jbs never stores the attention weights, so sow_weights must be False")
        if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
            raise ValueError("jbs fuses attention's two products, so the layer must not replace their einsums")
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
        position: Any = 0
        if mask is not None and not isinstance(mask, Mask | Layout):
            mask = jnp.asarray(mask).astype(bool)
            if query.shape[-3] == 1 < key.shape[-3]:
                position = _last_visible_key(mask, key.shape[-3])
        return attention(
            query,
            key,
            value,
            mask if shared_mask is None else shared_mask if mask is None else shared_mask & mask,
            is_causal=is_causal,
            q_offset=position,
            bias=bias,
            dropout_rate=0.0 if deterministic else dropout_rate,
            dropout_key=dropout_rng,
            broadcast_dropout=broadcast_dropout,
            precision=precision,
        )

    return attend


def _last_visible_key(mask: jax.Array, keys: int) -> jax.Array:
    """The last visible key for each batch element of a `[..., heads, 1, keys]` mask. In decoding it is the newest."""
    if mask.shape[-1:] != (keys,):
        raise ValueError(
            f"a lone query's position comes from the mask, which must end in {keys} keys, got {mask.shape}"
        )
    key_positions = jnp.expand_dims(jnp.arange(keys, dtype=jnp.int32), range(mask.ndim - 1))
    return jnp.where(mask, key_positions, 0).max(range(-min(mask.ndim, 3), 0))
