"""Checks the pools, scales and masks of paged attention. `sequences` checks the tables and lengths."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jbs.base import checks, sharding, staging
from jbs.masks.mask import Mask, as_array
from jbs.ops.attention.arguments import Arguments, checked_value_size
from jbs.ops.attention.paged.problem import FLOAT8
from jbs.ops.attention.paged.sequences import Pool


def checked_pages(name: str, value: Any, tokens_name: str, tokens: jax.Array) -> jax.Array:
    """Checks a pool against the `[tokens, heads, head size]` array that is used with it."""
    pages = checks.dense_array(name, value)
    checks.floating(tokens_name, tokens.dtype)
    if tokens.ndim != 3:
        raise ValueError(f"{tokens_name} must be [tokens, heads, head size], got shape {tokens.shape}")
    if pages.ndim != 4:
        raise ValueError(f"{name} must be [pages, page size, heads, head size], got shape {pages.shape}")
    if pages.shape[1].bit_count() != 1:
        raise ValueError(f"the page size, axis 1 of {name}, must be a power of two, got shape {pages.shape}")
    if pages.dtype not in (tokens.dtype, *FLOAT8):
        raise TypeError(
            f"{name} must be float8_e4m3fn, float8_e5m2, or {tokens.dtype} like {tokens_name}, got {pages.dtype}; "
            f"convert {tokens_name} with astype"
        )
    checks.count(f"the number of slots in {name}", pages.shape[0] * pages.shape[1])
    sharding.require(name, pages, ((), (), sharding.spec_of(pages)[2], ()))
    return pages


def checked_scale(name: str, value: Any, key_heads: int) -> jax.Array | None:
    """The factor of a pool, as a float32 scalar or `[K]`. A wrong traced one becomes NaN."""
    if value is None:
        return None
    scale = as_array(name, value)
    checks.real(name, scale.dtype)
    if scale.shape not in ((), (key_heads,)):
        raise ValueError(f"{name} must be a scalar or [{key_heads}], one for each key head, got shape {scale.shape}")
    if not checks.is_traced(scale) and not np.all(np.isfinite(host := np.asarray(scale, np.float32)) & (host > 0)):
        raise ValueError(f"{name} must be positive and finite, got {value}")
    with staging.beside(scale):
        scale = jnp.asarray(scale, jnp.float32)
        return jnp.where(jnp.isfinite(scale) & (scale > 0), scale, jnp.nan)


def checked_mask(mask: Any) -> Mask | None:
    if mask is None or (isinstance(mask, Mask) and mask.is_by_position):
        return mask
    raise TypeError(
        "the mask of paged attention must go by position: build it from masks.causal, window, prefix, ranges and "
        "from_mod. Layouts, boolean arrays, segments, lengths, tokens and from_fn cannot be used"
    )


class PagedArguments(Arguments):
    """Attention's `Arguments`, with the pools as `k` and `v`. Without `v_pages`, both are the pool of keys."""

    def __init__(self, q: Any, k_pages: Any, v_pages: Any, value_size: Any, precision: Precision) -> None:
        self.q = checks.dense_array("q", q)
        self.k = self.v = checked_pages("k_pages", k_pages, "q", self.q)
        shapes = f"q {self.q.shape} and k_pages {self.k.shape}"
        if v_pages is not None:
            self.v = checked_pages("v_pages", v_pages, "q", self.q)
            shapes = f"q {self.q.shape}, k_pages {self.k.shape} and v_pages {self.v.shape}"
            if self.k.shape[:3] != self.v.shape[:3]:
                raise ValueError(f"k_pages and v_pages may differ only in their head size, got {shapes}")
            if self.k.dtype != self.v.dtype:
                raise TypeError(f"k_pages and v_pages must have one dtype, got {self.k.dtype} and {self.v.dtype}")
        self.value_size = checked_value_size("v_pages", v_pages is not None, self.v.shape, value_size)
        self._check_heads(self.value_size, shapes)
        checks.count("the number of rows of q times its heads", self.q.shape[0] * self.query_heads)
        self.pool, self.precision = Pool(*self.k.shape[:2]), precision
        self.batch = self._token_batch = ()

    def per_head(self, name: str, values: Any) -> jax.Array | None:
        if values is not None and as_array(name, values).ndim > 1:
            raise ValueError(f"{name} must be [{self.query_heads}], one for each head of q, got {np.shape(values)}")
        return super().per_head(name, values)

    def pool_scale(self, name: str, value: Any) -> jax.Array | None:
        """`[N, 1, 1]` or `[1, 1]`. Even a Python number becomes an array, so that all layers share their kernels."""
        scale = checked_scale(name, value, self.heads[0])
        if scale is None:
            return None
        return (
            jnp.broadcast_to(scale[:, None], self.heads).ravel()[:, None, None] if scale.ndim else scale.reshape(1, 1)
        )

    def value_scale(self, name: str, value: Any) -> jax.Array | None:
        scale = self.pool_scale(name, value)
        return None if scale is None else self._with_heads(name, scale)
