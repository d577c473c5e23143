"""Random bits from counters, and stochastic rounding. `jbs_kernels.random_bits` draws the same bits."""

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
    """float32 `[R, width]` values in a 16-bit `dtype`, each rounded up or down so that its mean is exact.

    The noise comes from the number of steps taken, the `[R]` row numbers, the column and the value itself. So it is
    fresh for each new gradient, even if the steps are not counted.
    """
    dropped = 23 - jnp.finfo(dtype).nmant
    # Below float16's least normal number, its values are as far apart as just above it.
    shift = jnp.where(jnp.abs(values) < 2**-14, jnp.copysign(2**-14, values), 0) if dtype == jnp.float16 else 0
    bits = bitcast(values + shift, jnp.uint32)
    seeds = murmur_mix(murmur_mix(steps.astype(jnp.uint32) + 1) + rows.astype(jnp.uint32))[:, None]
    odd = (2 * jax.lax.broadcasted_iota(jnp.uint32, values.shape, 1) + 1) * np.uint32(0x9E3779B1)
    bits = (bits + ((bits ^ seeds) * odd >> (32 - dropped))) >> dropped << dropped
    return jnp.where(jnp.isnan(values), values, bitcast(bits, jnp.float32) - shift).astype(dtype)
