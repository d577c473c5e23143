"""Cleans the caller's indices into lists of distinct blocks."""

import jax
import jax.numpy as jnp

from jbs.sparse import padding


def distinct(indices: jax.Array, end: int) -> jax.Array:
    """Sorts each list. Repeats, and entries that are not in `range(end)`, become `end` but need not come last."""
    ascending = jnp.sort(jnp.where((indices >= 0) & (indices < end), indices, end), stable=False)
    before = jnp.pad(ascending[..., :-1], [(0, 0)] * (indices.ndim - 1) + [(1, 0)], constant_values=-1)
    return jnp.where(ascending == before, end, ascending)


def refined(blocks: jax.Array, factor: int, end: int) -> jax.Array:
    """Lists of blocks that are `factor` times smaller, of which there are `end`."""
    parts = blocks[..., None] * factor + padding.with_rank(jnp.arange(factor, dtype=jnp.int32), blocks.ndim + 1)
    return jnp.minimum(jax.lax.collapse(parts, -2), end)
