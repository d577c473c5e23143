"""Checks the arguments that `selected_attention` and `top_keys` have beside those of attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jbs.base import checks, sharding
from jbs.expressions.binding import MAX_POSITION, Coordinates
from jbs.masks.mask import saturated
from jbs.masks.rule import Rule
from jbs.ops.attention.arguments import Arguments, checked_value_size
from jbs.ops.attention.selected.problem import Pooling

MAX_BLOCK = 128
MAX_SELECTED = 2**20  # the keys in the slots of one token


def checked_block(block: Any) -> int:
    size = checks.count("block", block)
    if size.bit_count() != 1 or size > MAX_BLOCK:
        raise ValueError(f"block must be a power of two from 1 to {MAX_BLOCK}, got {block}")
    return size


def checked_pooling(block: Any, stride: Any, span: Any) -> Pooling:
    block = checked_block(block)
    stride = block if stride is None else checks.count("stride", stride)
    span = stride if span is None else checks.count("span", span, 4 * MAX_BLOCK)
    if not stride or not span or block % stride or span % stride:
        raise ValueError(f"stride must divide both block and span, got stride {stride}, block {block} and span {span}")
    return Pooling(block, stride, span)


class SelectedArguments(Arguments):
    """Attention's `Arguments`. Without `v`, both `k` and `v` are the keys."""

    def __init__(self, q: Any, k: Any, v: Any, value_size: Any, precision: Precision) -> None:
        self.precision = precision
        shapes = self._check_tokens(q=q, k=k) if v is None else self._check_tokens(q=q, k=k, v=v)
        self.value_size = checked_value_size("v", v is not None, self.v.shape, value_size)
        self._check_heads(self.value_size, shapes)

    def indices(self, indices: Any, block: int) -> jax.Array:
        """`[..., K or 1, 1, T, n]`, with at least one slot."""
        array = checks.as_array("indices", indices)
        checks.integral("indices", array.dtype)
        (length, _), key_heads = self.shape, self.heads[0]
        if array.ndim < 3 or array.shape[-3] != length or array.shape[-2] not in (1, key_heads):
            raise ValueError(
                f"indices must be [..., queries, key heads or 1, n], here [..., {length}, {key_heads} or 1, n], "
                f"got shape {array.shape}"
            )
        checks.count("the number of keys that a token selects, n times block,", array.shape[-1] * block, MAX_SELECTED)
        self.batch = checks.broadcast_batches(**{self._names: self.batch}, indices=array.shape[:-3])
        self._token_batch = self.batch
        if not isinstance(array, jax.Array):  # JAX would wrap 64-bit integers around.
            array = array.astype("float64").clip(-1, MAX_POSITION).astype("int32")
        array = saturated(array, MAX_POSITION)
        *batch, _, heads, _ = sharding.spec_of(array)
        sharding.require("indices", array, (*batch, (), heads, ()))
        if not array.shape[-1]:
            array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, 1)], constant_values=-1)
        return jnp.expand_dims(array.swapaxes(-3, -2), -3)

    def shared_rule(self, mask: Any, is_causal: bool, at: Coordinates) -> Rule:
        """A rule that can be evaluated at any token and key, and that the heads of a group share."""
        rule = self.rule(mask, is_causal, at)
        if any(term.layouts or term.bitmaps for term in rule.nested_terms):
            raise TypeError(
                "the mask cannot be a layout, a boolean array of queries by keys, or from_fn: build it from the other "
                "masks of jbs.masks, such as window, lengths, segments and from_mod"
            )
        if rule.batch_shape[-1:] not in ((), (1,)):
            raise ValueError(
                f"the {self.heads[1]} query heads of a group share their keys, so the mask must not depend on the "
                "head; for a mask that does, repeat the heads of k until there are as many as in q"
            )
        return rule

    def scales(self, scale: Any) -> tuple[float, jax.Array | None]:
        """The constant scale and the traced one. The default stays in the first, to keep dQ within float16's range."""
        scale, default = self.scale(scale), self.scale(None)
        return (scale, None) if isinstance(scale, float) else (default, scale / default)

    def check_whole_groups(self) -> None:
        axes = sharding.spec_of(self.q)[-2]
        if self.heads[0] % (devices := sharding.count(jax.typeof(self.q).sharding.mesh, axes)):
            raise ValueError(
                f"top_keys sums over the query heads of a group, so the {devices} devices that the heads of q are "
                f"sharded over must divide the {self.heads[0]} heads of k; gather the heads of q with jax.reshard"
            )

    def per_query(self, name: str, values: Any) -> jax.Array | None:
        """`[..., T, N]` numbers as float32 `[..., K, G, 1, T]`."""
        if values is None:
            return None
        array = checks.dense_array(name, values)
        if array.shape[-2:] != (self.shape[0], self.query_heads):
            raise ValueError(f"{name} must be [..., {self.shape[0]}, {self.query_heads}], got shape {array.shape}")
        checks.floating(name, array.dtype)
        return self._with_heads(name, array.astype(jnp.float32).mT[..., None, :])

    def pool(self, pooling: Pooling, num_keys: Any) -> None:
        """Makes the columns of `shape` the keys that the rows of `k` stand for."""
        length, rows = self.shape
        keys = (rows if pooling.span == 1 else length) if num_keys is None else checks.count("num_keys", num_keys)
        fewest, most = max((keys - pooling.span) // pooling.stride + 1, 0), -(-keys // pooling.stride)
        if not fewest <= rows <= most:
            raise ValueError(
                f"k has {rows} rows, but {keys} keys give from {fewest} to {most} rows of {pooling.span} keys at a "
                f"stride of {pooling.stride}; pool the keys, and pass num_keys if they are not as many as the queries"
            )
        self.shape = length, keys
