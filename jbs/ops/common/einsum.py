"""A matrix product with a float32 result on every platform."""

import functools

import jax
import jax.numpy as jnp
from jax.lax import Precision


def einsum_float32(formula: str, left: jax.Array, right: jax.Array, precision: Precision) -> jax.Array:
    """`jnp.einsum` with a float32 result."""
    multiply = functools.partial(jnp.einsum, formula, precision=precision, preferred_element_type=jnp.float32)
    # XLA's CPU runtime lacks some products of 16-bit floats into float32.
    return jax.lax.platform_dependent(
        left, right, default=multiply, cpu=lambda x, y: multiply(x.astype(jnp.float32), y.astype(jnp.float32))
    )
