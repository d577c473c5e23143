"""MX4 quantisation in plain JAX. It computes on integer bits, because a CPU flushes subnormal floats to zero."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import bitcast_convert_type as bitcast

_INFINITY, _NAN, _ONE = 0x7F800000, 0x7FC00000, 0x3F800000
# The midpoints between successive E2M1 magnitudes, each as the exponent and top two mantissa bits of a float32.
_THRESHOLDS = (np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], np.float32).view(np.int32) >> 21).tolist()


def quantize(x: jax.Array, noise: jax.Array | None, group_size: int, rounding_bias: int) -> jax.Array:
    if x.dtype == jnp.bfloat16:
        bits = bitcast(x, jnp.int16).astype(jnp.int32) << 16
    else:
        bits = bitcast(x.astype(jnp.float32), jnp.int32)
    bits = jnp.pad(bits, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % group_size)]).reshape(-1, group_size)
    magnitudes = bits & 0x7FFFFFFF
    amax = magnitudes.max(1, keepdims=True)
    biased = amax + rounding_bias + (0 if noise is None else noise.reshape(-1, 1))
    exponent = jnp.clip((biased >> 23) - 2, 0, 252)

    subnormal = (bitcast(magnitudes.astype(jnp.float32), jnp.int32) >> 21) - 149 * 4
    scaled = jnp.where(magnitudes < 1 << 23, subnormal, magnitudes >> 21) - (exponent - 127) * 4
    codes = (bits >> 28) & 8
    for threshold in _THRESHOLDS:
        codes += (scaled >= threshold).astype(jnp.int32)
    pairs = jnp.where(amax < _INFINITY, codes[:, ::2] + 16 * codes[:, 1::2], 0).astype(jnp.uint8)
    exponent = jnp.where(amax < _INFINITY, exponent, 255).astype(jnp.uint8)
    return jnp.concatenate([pairs, exponent], axis=1).reshape((*x.shape[:-1], -1))


def dequantize(packed: jax.Array, group_size: int, length: int, dtype: Any) -> jax.Array:
    groups = packed.reshape(-1, group_size // 2 + 1).astype(jnp.int32)
    exponent = groups[:, -1:]
    codes = jnp.stack([groups[:, :-1] & 15, groups[:, :-1] >> 4], axis=-1).reshape(-1, group_size)
    magnitude = codes & 7
    unscaled = jnp.where(magnitude == 1, _ONE - (1 << 23), _ONE + ((magnitude - 2) << 22))
    exponent_field = (unscaled >> 23) + exponent - 127
    subnormal = magnitude << (21 + jnp.minimum(exponent, 1))
    bits = jnp.where(
        exponent_field < 1, subnormal, jnp.where(exponent_field > 254, _INFINITY, unscaled + ((exponent - 127) << 23))
    )
    bits = jnp.where(exponent == 255, _NAN, jnp.where(magnitude == 0, 0, bits | (codes >> 3 << 31)))
    values = bitcast(bits, jnp.float32).reshape((*packed.shape[:-1], -1))[..., :length]
    if dtype == jnp.float16:  # The largest float16 values quantise to 2^16, which would overflow.
        values = jnp.where(jnp.abs(values) == 2**16, values * (65504 / 2**16), values)
    return values.astype(dtype)
