"""How the routines of `ragged_dot` cut groups of rows into tiles. A tile starts where its group does."""

import jax
import jax.numpy as jnp


def first_tiles(bounds: jax.Array, height: int) -> jax.Array:
    """For each of the `bounds`, how many tiles of that height lie before it."""
    counts = (jnp.diff(bounds) + (height - 1)) // height
    return jnp.cumulative_sum(counts, axis=-1, dtype=jnp.int32, include_initial=True)
