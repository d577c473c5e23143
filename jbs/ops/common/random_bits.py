"""Counter-based random bits and stochastic rounding. `jbs_kernels.common.random_bits` draws the same bits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import bitcast_convert_type as bitcast


def murmur_mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, of uint32."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def rounded_stochastically(values: jax.Array, dtype: Any, steps: jax.Array, rows: jax.Array) -> jax.Array:
    """Rounds float32 `[R, width]` values to a 16-bit `dtype`, up or down at random, so that the rounding is unbiased.

    The noise is a hash of the step count, the `[R]` row indices, the column and the value itself. Because it depends on
    the value, it is fresh for each new gradient even if the caller does not count steps.
    """
    dropped_bits = 23 - jnp.finfo(dtype).nmant
    # float16's subnormals have the same spacing as its smallest normal numbers, so they are shifted into that range.
    shift = jnp.where(jnp.abs(values) < 2**-14, jnp.copysign(2**-14, values), 0) if dtype == jnp.float16 else 0
    bits = bitcast(values + shift, jnp.uint32)
    seeds = murmur_mix(murmur_mix(steps.astype(jnp.uint32) + 1) + rows.astype(jnp.uint32))[:, None]
    multipliers = (2 * jax.lax.broadcasted_iota(jnp.uint32, values.shape, 1) + 1) * np.uint32(0x9E3779B1)
    bits = (bits + ((bits ^ seeds) * multipliers >> (32 - dropped_bits))) >> dropped_bits << dropped_bits
    return jnp.where(jnp.isnan(values), values, bitcast(bits, jnp.float32) - shift).astype(dtype)
