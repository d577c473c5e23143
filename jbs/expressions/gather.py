"""A gather whose gradient has the same bits on every run. XLA's own adds with atomics on a GPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base import sharding
from jbs.core.derivative import summed_to

# Up to this size, comparing every index with every entry takes one launch, and is faster than sorting.
_SMALL_TABLE = 256


def gather(table: jax.Array, index: jax.Array) -> jax.Array:
    """The entries of a `[..., size]` table at `[..., n]` indices, which are in range. The batch axes broadcast."""
    rank = max(table.ndim, index.ndim)
    table, index = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in sharding.varying_alike(table, index))
    return _gather(table.shape, table, index)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather(shape: tuple[int, ...], table: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(table, index, -1, mode="clip")


def _forward(shape: tuple[int, ...], table: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _gather(shape, table, index), index


def _backward(shape: tuple[int, ...], index: jax.Array, cotangent: jax.Array) -> tuple[Any, None]:
    if shape[-1] <= _SMALL_TABLE:
        is_hit = index[..., None, :] == jax.lax.broadcasted_iota(
            index.dtype, (*(1,) * (index.ndim - 1), shape[-1], 1), index.ndim - 1
        )
        sums = jnp.where(is_hit, cotangent[..., None, :], 0).sum(-1)
    else:
        sums = _sums_by_sorting(shape[-1], index, cotangent)
    return summed_to(sums, shape), None


def _sums_by_sorting(size: int, index: jax.Array, cotangent: jax.Array) -> jax.Array:
    """Sorts the indices, sums each run of equal ones by doubling, and stores the sum at the run's end."""
    order = sharding.argsort(index)
    index, sums = (jnp.take_along_axis(x, order, -1, mode="clip") for x in (index, cotangent))
    for bit in range((index.shape[-1] - 1).bit_length()):
        sums += jnp.where(_shifted(index, 1 << bit) == index, _shifted(sums, 1 << bit), 0)
    places = jnp.where(_shifted(index, -1) != index, index, size)

    @functools.partial(jnp.vectorize, signature="(n),(n)->(size)")
    def stored(places: jax.Array, sums: jax.Array) -> jax.Array:
        return jnp.zeros_like(sums, shape=size).at[places].set(sums, mode="drop")

    return stored(places, sums)


def _shifted(x: jax.Array, by: int) -> jax.Array:
    """`x` moved along its last axis, with -1 in the places that it leaves."""
    return jax.lax.pad(x, jnp.asarray(-1, x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)])


_gather.defvjp(_forward, _backward)
