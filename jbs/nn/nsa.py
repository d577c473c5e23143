"""Native Sparse Attention (NSA) for Flax, after Yuan et al., 2025."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PrecisionLike
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jbs import masks
from jbs.base import checks
from jbs.masks.mask import integers
from jbs.nn.attention import Rope, rotated
from jbs.ops.attention.api import attention
from jbs.ops.attention.selected.api import selected_attention, top_keys
from jbs.ops.attention.selected.arguments import checked_pooling

_LECUN = initializers.lecun_normal()


class NativeSparseAttention(nnx.Module):
    """Causal self-attention as the gated sum of three sparse branches, each with its own keys and values.

    The compressed branch attends to learned summaries of the keys. The selected branch attends to the blocks whose
    summaries got the most weight from the query heads of a group. The window branch attends to the latest keys. The
    default sizes are those of the NSA paper.

    Args:
        features: The size of a token.
        num_heads: The number of query heads.
        num_kv_heads: The number of key heads, which divides `num_heads`.
        head_dim: The size of a head.
        block: The keys in a selected block, a power of two up to 128.
        num_blocks: The blocks that each token selects.
        window: The keys in the window, the token itself included.
        stride: The keys from one summary to the next. It divides `block` and `span`.
        span: The keys in a summary.
        first: How many blocks at the start of the sequence are always selected.
        local: How many blocks that end with the token's own are always selected.
        rope: An `nnx.RoPE`, which rotates the queries and keys before anything else reads them.
        dtype: The dtype of the computation. By default it is promoted from the input and the parameters.
        param_dtype: The dtype of the parameters.
        precision: The precision of float32 products, as in `jnp.matmul`.
        kernel_init: The initialiser for the projections, by default LeCun normal.
        rngs: The random streams. Initialisation uses `params`.

    Attributes:
        query: The projection to `[num_heads, head_dim]`.
        keys: The three branches' projections to `[num_kv_heads, head_dim]`: compressed, selected and window.
        values: The same.
        gate: The projection to `[num_heads, 3]`, whose sigmoid weights the branches.
        compress_key: A Param, `[span, head_dim, head_dim]`, which maps keys to their summary. It starts as their mean.
        compress_value: The same for values.
        out: The projection back to `features`.

    Example:
        >>> layer = jbs.nn.NativeSparseAttention(32, 4, 1, 16, block=16, num_blocks=4, window=16, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 100, 32))).shape
        (2, 100, 32)
    """

    def __init__(
        self,
        features: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        block: int = 64,
        num_blocks: int = 16,
        window: int = 512,
        stride: int = 16,
        span: int = 32,
        first: int = 1,
        local: int = 2,
        rope: Rope | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _LECUN,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = {"features": features, "num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
        for name, size in (sizes | {"num_blocks": num_blocks, "window": window}).items():
            if not checks.count(name, size):
                raise ValueError(f"{name} must be at least 1")
        if num_heads % num_kv_heads:
            raise ValueError(f"num_kv_heads, {num_kv_heads}, must divide num_heads, {num_heads}")
        if checks.count("first", first) + checks.count("local", local) > num_blocks:
            raise ValueError(f"first and local, {first} and {local}, must not add up to over num_blocks, {num_blocks}")
        checked_pooling(block, stride, span)
        self.features, self.num_blocks, self.window, self.first, self.local = features, num_blocks, window, first, local
        self.block, self.stride, self.span, self.rope, self.precision = block, stride, span, rope, precision
        linear = functools.partial(
            nnx.LinearGeneral,
            use_bias=False,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            rngs=rngs,
        )
        self.query, self.gate = linear(features, (num_heads, head_dim)), linear(features, (num_heads, 3))
        self.keys, self.values = (
            nnx.List([linear(features, (num_kv_heads, head_dim)) for _ in range(3)]) for _ in "kv"
        )
        self.compress_key, self.compress_value = (
            nnx.Param(jnp.tile(jnp.eye(head_dim, dtype=param_dtype) / span, (span, 1, 1))) for _ in "kv"
        )
        self.out = linear((num_heads, head_dim), features, axis=(-2, -1))

    def __call__(
        self, inputs: ArrayLike, *, segment_ids: ArrayLike | None = None, positions: ArrayLike | None = None
    ) -> jax.Array:
        """Takes `[..., T, features]` inputs, and returns outputs of that shape.

        Args:
            inputs: The tokens.
            segment_ids: `[..., T]` integers that keep packed documents apart. A negative one is padding, which gives 0.
            positions: `[..., T]` integers for `rope`, by default each token's place in the sequence.
        """
        x = checks.features("inputs", checks.dense_array("inputs", inputs, 2), self.features)
        if positions is not None and self.rope is None:
            raise ValueError("positions are for rotary embeddings: pass rope=nnx.RoPE() to the layer")
        if segment_ids is not None:
            is_real = _per_token("segment_ids", segment_ids, x.shape[:-1]) >= 0
            x = jnp.where(jax.lax.broadcast_to_rank(is_real[..., None], x.ndim), x, 0)
        q, keys = self.query(x), [project(x) for project in self.keys]
        if self.rope is not None:
            at = None if positions is None else _per_token("positions", positions, x.shape[:-1])
            q, *keys = (rotated(self.rope, tokens, at) for tokens in (q, *keys))
        values, gates = [project(x) for project in self.values], jax.nn.sigmoid(self.gate(x))
        return self.out(self.attend(q, keys, values, gates, segment_ids=segment_ids))

    def attend(
        self,
        q: jax.Array,
        keys: Sequence[jax.Array],
        values: Sequence[jax.Array],
        gates: jax.Array,
        *,
        segment_ids: ArrayLike | None = None,
        q_offset: ArrayLike = 0,
    ) -> jax.Array:
        """The layer between its projections. Returns `[..., T, num_heads, head_dim]`.

        Args:
            q: `[..., T, num_heads, head_dim]`.
            keys: Three arrays of `[..., S, num_kv_heads, head_dim]`, for the compressed, selected and window branches.
            values: The same.
            gates: `[..., T, num_heads, 3]` factors for the branches.
            segment_ids: `[..., T]`, if the queries and the keys are the same tokens.
            q_offset: In decoding, the position of the first query among the keys, a scalar or `[...]`.
        """
        _check_branches(q, keys, values, gates)
        length, num_keys = q.shape[-3], keys[0].shape[-3]
        k, v = self._compressed(keys[0], self.compress_key), self._compressed(values[0], self.compress_value)
        offset = integers("q_offset", q_offset).astype(jnp.int32)[..., None]
        positions = offset + jax.lax.broadcast_to_rank(jnp.arange(length, dtype=jnp.int32), offset.ndim)
        finished = masks.ranges(0, (positions + 1 - self.span) // self.stride + 1)
        latest, earlier = masks.window(self.window - 1), masks.causal()
        if segment_ids is not None:
            ids = _per_token("segment_ids", segment_ids, q.shape[:-2])
            of_spans, is_whole = (x[..., self.span - 1 :: self.stride] for x in (ids, _ends_a_run(ids, self.span)))
            finished &= masks.segments(ids, of_spans) & masks.tokens(kv=is_whole)
            latest, earlier = latest & masks.segments(ids), earlier & masks.segments(ids)
            # `top_keys` tests only the ends of a span, between which another document may lie.
            k = jnp.where(jax.lax.broadcast_to_rank(is_whole[..., None, None], k.ndim), k, 0)

        compressed, lse = attention(q, k, v, finished, precision=self.precision, return_lse=True)
        common: dict[str, Any] = {
            "block": self.block,
            "mask": earlier,
            "q_offset": q_offset,
            "precision": self.precision,
        }
        pooling: dict[str, Any] = {"stride": self.stride, "span": self.span, "num_keys": num_keys, "lse": lse}
        indices = top_keys(q, k, self.num_blocks, first=self.first, local=self.local, **common, **pooling)
        selected = selected_attention(q, keys[1], values[1], indices, **common)
        recent = attention(q, keys[2], values[2], latest, q_offset=q_offset, precision=self.precision)
        branches = (
            gates[..., n, None].astype(jnp.float32) * x.astype(jnp.float32)
            for n, x in enumerate((compressed, selected, recent))
        )
        return functools.reduce(jnp.add, branches).astype(q.dtype)

    def _compressed(self, x: jax.Array, kernel: nnx.Param[jax.Array]) -> jax.Array:
        """A summary of each whole span of `[..., S, heads, head_dim]` tokens."""
        *batch, length, heads, head_dim = x.shape
        strides, rows = length // self.stride, max((length - self.span) // self.stride + 1, 0)
        pieces = x[..., : strides * self.stride, :, :].reshape(*batch, strides, self.stride, heads, head_dim)
        matrices = kernel[...].astype(x.dtype).reshape(-1, self.stride, head_dim, head_dim)
        product = functools.partial(jnp.einsum, precision=self.precision, preferred_element_type=jnp.float32)
        parts = (product("...cskh,shd->...ckd", pieces[..., n : n + rows, :, :, :], m) for n, m in enumerate(matrices))
        return functools.reduce(jnp.add, parts).astype(x.dtype)


def _per_token(name: str, values: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    array = integers(name, values, 1)
    if array.shape[-1] != shape[-1] or not checks.broadcasts_to(array.shape, shape):
        raise ValueError(f"{name} must be [..., tokens], here {shape}, got {array.shape}")
    return array


def _check_branches(q: jax.Array, keys: Sequence[jax.Array], values: Sequence[jax.Array], gates: jax.Array) -> None:
    shapes = [jnp.shape(x) for x in (*keys, *values)]
    if len(keys) != 3 or len(values) != 3 or len({shape[-3:] for shape in shapes}) > 1 or len(shapes[0]) < 3:
        raise ValueError(
            "keys and values must each be three arrays of [..., tokens, heads, head size], all with the same tokens, "
            f"heads and head size, got {len(keys)} and {len(values)} of shapes {shapes}"
        )
    if jnp.shape(gates) != (*q.shape[:-1], 3):
        raise ValueError(f"gates must be [..., tokens, heads, 3], here {(*q.shape[:-1], 3)}, got {jnp.shape(gates)}")


def _ends_a_run(ids: jax.Array, span: int) -> jax.Array:
    """Whether the `span` tokens that end with each token all have one id."""
    axis, edges = ids.ndim - 1, [(0, 0)] * (ids.ndim - 1)
    places = jax.lax.broadcast_to_rank(jnp.arange(ids.shape[-1], dtype=jnp.int32), ids.ndim)
    starts = jax.lax.cummax(jnp.where(ids == jnp.pad(ids, [*edges, (1, 0)])[..., :-1], 0, places), axis)
    return places - starts >= span - 1
