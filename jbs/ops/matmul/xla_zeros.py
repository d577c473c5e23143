"""Sparse times dense in plain JAX, where a stored zero counts as absent, and so passes on no NaN."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jbs.core.operand import Operand


def skipping_zeros(multiply: Callable[[Operand, Operand], jax.Array], a: Operand, b: Operand) -> jax.Array:
    """`multiply(a, b)`, of which one is sparse. It takes three products if the dense one is not all finite."""
    sparse, dense = (a, b) if a.is_sparse else (b, a)

    def product(blocks: jax.Array, values: jax.Array) -> jax.Array:
        data = (blocks, values) if a.is_sparse else (values, blocks)
        pairs = zip((a, b), data, strict=True)
        return multiply(*(dataclasses.replace(x, data=own.astype(x.data.dtype)) for x, own in pairs))

    def plain() -> jax.Array:
        return multiply(a, b)

    def careful() -> jax.Array:
        is_finite = jnp.isfinite(dense.data)
        is_reached = product(sparse.data != 0, ~is_finite) > 0
        return jnp.where(is_reached, plain(), product(sparse.data, jnp.where(is_finite, dense.data, 0)))

    return jax.lax.cond(jnp.isfinite(dense.data).all(), plain, careful)
