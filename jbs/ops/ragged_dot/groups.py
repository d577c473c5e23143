"""Splits the groups of a grouped GEMM into tile rows. Each group starts a new tile, in every backend."""

import jax
import jax.numpy as jnp


def first_tiles(bounds: jax.Array, block_m: int) -> jax.Array:
    """For each of the `bounds`, the number of tiles of `block_m` rows that lie before it."""
    counts = (jnp.diff(bounds) + (block_m - 1)) // block_m
    if counts.size * counts.shape[-1] <= 2**19:  # XLA gives each thread of a short cumulative sum a long serial loop.
        is_before = jnp.tri(bounds.shape[-1], counts.shape[-1], -1, bool)
        return jnp.where(jnp.expand_dims(is_before, range(counts.ndim - 1)), counts[..., None, :], 0).sum(-1, jnp.int32)
    return jnp.cumulative_sum(counts, axis=-1, dtype=jnp.int32, include_initial=True)
