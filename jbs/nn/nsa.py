"""Native Sparse Attention (NSA) for Flax, after Yuan et al., 2025."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import PrecisionLike
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jbs import masks
from jbs.base import checks
from jbs.masks.mask import Mask, integers
from jbs.nn.attention import Rope, rotated
from jbs.nn.documents import packing_of, places_in_documents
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
        first: How many blocks at the start of the sequence, or of a packed document, are always selected.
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
            segment_ids: `[..., T]` integers. The tokens with one id are a document, which gives what it would give
                alone. A negative id is padding, which gives 0.
            positions: `[..., T]` integers for `rope`, by default each token's place in its sequence or document.
        """
        x = checks.features("inputs", checks.dense_array("inputs", inputs, 2), self.features)
        if positions is not None and self.rope is None:
            raise ValueError("positions are for rotary embeddings: pass rope=nnx.RoPE() to the layer")
        if segment_ids is not None:
            ids = _per_token("segment_ids", segment_ids, x.shape[:-1])
            x = jnp.where(jax.lax.broadcast_to_rank(ids[..., None] >= 0, x.ndim), x, 0)
            if self.rope is not None and positions is None:
                positions = places_in_documents(ids)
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
        if segment_ids is not None:
            if keys[0].shape[-3] != q.shape[-3] or checks.is_traced(q_offset) or np.any(np.asarray(q_offset)):
                raise ValueError("with segment_ids, the queries must be the same tokens as the keys, with no q_offset")
            ids = _per_token("segment_ids", segment_ids, q.shape[:-2])
            if ids.size:
                return self._of_documents(q, keys, values, gates, ids)
        return self._of_sequence(q, keys, values, gates, q_offset)

    def _of_sequence(
        self,
        q: jax.Array,
        keys: Sequence[jax.Array],
        values: Sequence[jax.Array],
        gates: jax.Array,
        q_offset: ArrayLike,
    ) -> jax.Array:
        k, v = self._compressed(keys[0], self.compress_key), self._compressed(values[0], self.compress_value)
        offset = integers("q_offset", q_offset).astype(jnp.int32)[..., None]
        positions = offset + jax.lax.broadcast_to_rank(jnp.arange(q.shape[-3], dtype=jnp.int32), offset.ndim)
        finished = masks.ranges(0, self._finished(positions))
        compressed, lse = attention(q, k, v, finished, precision=self.precision, return_lse=True)
        indices = self._top_blocks(q, k, lse, num_keys=keys[0].shape[-3], q_offset=q_offset)
        return _gated(gates, compressed, *self._uncompressed(q, keys[1:], values[1:], indices, None, q_offset))

    def _of_documents(
        self, q: jax.Array, keys: Sequence[jax.Array], values: Sequence[jax.Array], gates: jax.Array, ids: jax.Array
    ) -> jax.Array:
        # A short document selects all its keys, and they lie in at most `count` blocks wherever it starts.
        count = max(self.num_blocks, 2)
        packing = packing_of(ids, self.block, self.stride, longest_short=(count - 1) * self.block)
        q = packing.spread(q)
        k = self._compressed(packing.spread(keys[0], summarised=True), self.compress_key)
        v = self._compressed(packing.spread(values[0], summarised=True), self.compress_value)
        finished = masks.ranges(packing.first_summaries, packing.first_summaries + self._finished(packing.places))
        compressed, lse = attention(q, k, v, finished, precision=self.precision, return_lse=True)

        has_choice = packing.places >= self.num_blocks * self.block
        stops = jnp.where(has_choice, packing.starts + packing.places + 1, 0)
        best = self._top_blocks(q, k, lse, mask=masks.ranges(packing.starts, stops))
        best = jnp.pad(best, [(0, 0)] * (best.ndim - 1) + [(0, count - self.num_blocks)], constant_values=-1)
        with jax.numpy_rank_promotion("allow"):
            starts, places = packing.starts[..., None, None], packing.places[..., None, None]
            blocks = starts // self.block + np.arange(count, dtype=np.int32)
            every = jnp.where(blocks <= (starts + places) // self.block, blocks, -1)
            indices = jnp.where(has_choice[..., None, None], best, every)
        keys, values = ([packing.spread(x) for x in branches[1:]] for branches in (keys, values))
        others = self._uncompressed(q, keys, values, indices, masks.segments(packing.starts), 0)
        return packing.collected(_gated(packing.spread(gates), compressed, *others))

    def _finished(self, positions: jax.Array) -> jax.Array:
        """How many spans end at or before each position. It may be negative if none does."""
        return (positions + 1 - self.span) // self.stride + 1

    def _top_blocks(self, q: jax.Array, k: jax.Array, lse: jax.Array, **options: Any) -> jax.Array:
        options |= {name: getattr(self, name) for name in ("block", "stride", "span", "first", "local", "precision")}
        return top_keys(q, k, self.num_blocks, is_causal=True, lse=lse, **options)

    def _uncompressed(
        self,
        q: jax.Array,
        keys: Sequence[jax.Array],
        values: Sequence[jax.Array],
        indices: jax.Array,
        mask: Mask | None,
        q_offset: ArrayLike,
    ) -> tuple[jax.Array, jax.Array]:
        """The selected branch and the window branch, from their keys and values."""
        common: dict[str, Any] = {"q_offset": q_offset, "precision": self.precision}
        latest = masks.window(self.window - 1)
        return (
            selected_attention(q, keys[0], values[0], indices, block=self.block, mask=mask, is_causal=True, **common),
            attention(q, keys[1], values[1], latest if mask is None else latest & mask, **common),
        )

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


def _gated(gates: jax.Array, *branches: jax.Array) -> jax.Array:
    terms = (gates[..., n, None].astype(jnp.float32) * x.astype(jnp.float32) for n, x in enumerate(branches))
    return functools.reduce(jnp.add, terms).astype(branches[0].dtype)
