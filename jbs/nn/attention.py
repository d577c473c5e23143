"""`jbs.attention` in the form that Flax's multi-head attention calls."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.nnx.nn.dtypes import promote_dtype

from jbs.base import checks
from jbs.masks.mask import Mask, MaskLike, as_mask
from jbs.ops.attention.api import attention
from jbs.sparse.layout import Layout

type Rope = Callable[[jax.Array, jax.Array | None], jax.Array]

_FLAX_LAYERS = ("flax.nnx.nn.attention", "flax.linen.attention")


def attention_fn(
    mask: MaskLike | None = None,
    *,
    score_mod: Callable[..., Any] | None = None,
    rope: Rope | None = None,
    decode: bool | None = None,
) -> Callable[..., jax.Array]:
    """Returns an `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    A query sees a key only if both `mask` and the mask passed to the layer's call allow it. The call's mask may be
    Flax's array of 0 and 1 or, unless the layer is decoding, a jbs mask. When the layer decodes, the query's position
    is its place in the layer's cache.

    Args:
        mask: The mask that every call shares, such as a sliding window. Pass a mask whose data changes, such as
            document boundaries, to the layer's call instead.
        score_mod: As in `jbs.attention`. Flax does not see the arrays that it closes over, so to train those, make the
            function inside the module's call, from its parameters.
        rope: An `nnx.RoPE`, which rotates the queries and keys. It goes by the `input_positions` of the layer's call,
            `[..., length]`, or else by each token's place in the sequence. In decoding it goes by the places in the
            cache, and refuses `input_positions`.
        decode: What a single query with a mask array is, in a layer that is not decoding. If True, it is the newest
            token of a cache that you keep, and stands at the last key that the array lets it see. If False, it stays at
            position 0, as in cross-attention. None counts as True, but with `rope` or `score_mod` refuses such a call.

    Example:
        >>> attend = jbs.nn.attention_fn(jbs.masks.window(7))
        >>> layer = nnx.MultiHeadAttention(2, 32, attention_fn=attend, decode=False, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 40, 32)), mask=jbs.masks.segments(jnp.arange(40) // 25)).shape
        (1, 40, 32)
    """
    shared_mask = None if mask is None else as_mask("mask", mask)
    if rope is not None and (isinstance(rope, type) or not callable(rope)):
        raise TypeError(f"rope must be an nnx.RoPE() or None, got {rope!r}")
    if not isinstance(decode, bool | None):
        raise TypeError(f"decode must be True, False or None, got {decode!r}")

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
        input_positions: Any = None,
    ) -> jax.Array:
        if module is not None:
            raise ValueError("jbs never stores the attention weights, so sow_weights must be False")
        if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
            raise ValueError("jbs fuses attention's two products, so the layer must not replace their einsums")
        if input_positions is not None and rope is None:
            raise ValueError("input_positions are for rotary embeddings: pass rope=nnx.RoPE() to jbs.nn.attention_fn")
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
        position = None
        if mask is not None and not isinstance(mask, Mask | Layout):
            is_lone = query.shape[-3] == 1 < key.shape[-3]
            index = _cache_index(mask) if is_lone else None
            mask = jnp.asarray(mask).astype(bool)
            if index is not None:
                position = jnp.minimum(index, key.shape[-3] - 1)  # A full cache overwrites its last slot.
            elif is_lone and decode is not False:
                if decode is None and (rope is not None or score_mod is not None):
                    raise ValueError(
                        "rope and score_mod need the position of a lone query with a mask array: pass decode=True to "
                        "jbs.nn.attention_fn if it is the newest token of a cache, or decode=False for cross-attention"
                    )
                position = _last_visible_key(mask, key.shape[-3])
        if rope is not None:
            q_positions, kv_positions = _rotary_positions(query, key, input_positions, position)
            query, key = rotated(rope, query, q_positions), rotated(rope, key, kv_positions)
        return attention(
            query,
            key,
            value,
            mask if shared_mask is None else shared_mask if mask is None else shared_mask & mask,
            is_causal=is_causal,
            q_offset=0 if position is None else position,
            bias=bias,
            score_mod=score_mod,
            dropout_rate=0.0 if deterministic else dropout_rate,
            dropout_key=dropout_rng,
            broadcast_dropout=broadcast_dropout,
            precision=precision,
        )

    return attend


def _rotary_positions(query: jax.Array, key: jax.Array, given: Any, newest: jax.Array | None) -> tuple[Any, Any]:
    """The positions of the queries and of the keys. None counts from 0, and `newest` is a decoded token's place."""
    if newest is not None:
        if given is not None:
            raise ValueError(
                "Flax's decoding cache does not keep the keys' positions, so a lone query with a mask array cannot "
                "take input_positions. Leave them out: each token is then rotated by its place in the cache"
            )
        return newest[..., None], jnp.arange(key.shape[-3])
    if given is None:
        return None, None
    given = checks.dense_array("input_positions", given, 1)
    if given.shape[-1] != query.shape[-3] or not checks.broadcasts_to(given.shape, query.shape[:-2]):
        raise ValueError(f"input_positions must be [..., length], here {query.shape[:-2]}, got {given.shape}")
    if key.shape[-3] != query.shape[-3]:
        raise ValueError(
            f"input_positions serve both queries and keys, which must be as many, got {query.shape[-3]} and "
            f"{key.shape[-3]}"
        )
    return given, given


def rotated(rope: Rope, x: jax.Array, positions: jax.Array | None) -> jax.Array:
    """Rotates `[..., length, heads, size]` tokens, and keeps their dtype. `rope` takes one sequence's positions."""
    by_head = x.swapaxes(-3, -2)
    if positions is None or positions.ndim == 1:
        turned = rope(by_head, positions)
    else:
        positions = jax.lax.broadcast_to_rank(positions, x.ndim - 2)
        turned = jnp.vectorize(rope, signature="(n,t,h),(t)->(n,t,h)")(by_head, positions)
    return turned.swapaxes(-3, -2).astype(x.dtype)


def _cache_index(mask: Any) -> jax.Array | None:
    """The place in its cache of the token that a Flax layer is decoding, if such a layer made `mask`.

    Flax passes it to no `attention_fn`, and the mask does not show it if it hides the token from itself. So it is read
    from the layer's running call. A wrapper that changes or traces the mask hides that call, as it may move the keys.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _FLAX_LAYERS and frame.f_locals.get("mask") is mask:
            return frame.f_locals.get("cur_index")
        frame = frame.f_back
    return None


def _last_visible_key(mask: jax.Array, keys: int) -> jax.Array:
    """The last visible key for each batch element of a `[..., heads, 1, keys]` mask. In decoding it is the newest."""
    if mask.shape[-1:] != (keys,):
        raise ValueError(
            f"a lone query's position comes from the mask, which must end in {keys} keys, got {mask.shape}"
        )
    key_positions = jnp.expand_dims(jnp.arange(keys, dtype=jnp.int32), range(mask.ndim - 1))
    return jnp.where(mask, key_positions, 0).max(range(-min(mask.ndim, 3), 0))
