"""Random operands and indices. They are made on the device, with no large temporaries."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.selected.workloads import Workload

_PIECES = 64


@functools.partial(jax.jit, static_argnums=1)
def normal(seed: int, shape: tuple[int, ...]) -> jax.Array:
    """Draws a piece at a time, since an array may take 10 GiB."""
    keys, size = jax.random.split(jax.random.key(seed), _PIECES), math.prod(shape) // _PIECES
    return jax.lax.map(lambda key: jax.random.normal(key, (size,), jnp.bfloat16), keys).reshape(shape)


def operands(work: Workload) -> list[jax.Array | None]:
    """q, k, v and a cotangent."""
    return [shape and normal(seed, shape) for seed, shape in enumerate(work.shapes)]


def _distinct(key: jax.Array, ends: jax.Array, count: int) -> jax.Array:
    """`count` distinct random numbers below each of `ends`, by Floyd's algorithm. Those that are lacking are -1."""

    def draw(step: jax.Array, drawn: jax.Array) -> jax.Array:
        top = ends - count + step
        number = jax.random.randint(jax.random.fold_in(key, step), ends.shape, 0, top + 1)
        return drawn.at[step].set(jnp.where(top < 0, -1, jnp.where((drawn == number).any(0), top, number)))

    return jnp.moveaxis(jax.lax.fori_loop(0, count, draw, jnp.full((count, *ends.shape), -1)), 0, -1)


@functools.partial(jax.jit, static_argnums=0)
def _indices(work: Workload, positions: jax.Array) -> jax.Array:
    (for_choice, for_order), unused = jax.random.split(jax.random.key(0)), work.length // work.block
    own = jnp.broadcast_to(positions[:, None] // work.block, (work.batch, len(positions), work.key_heads))
    if work.block == 1:
        keys = _distinct(for_choice, own + 1, work.count)
        order = jnp.where(keys < 0, 1, jax.random.uniform(for_order, keys.shape))
        return jax.lax.sort_key_val(order, jnp.where(keys < 0, unused, keys))[1]
    between = _distinct(for_choice, own - 1, work.count - 2)
    forced = jnp.stack([jnp.zeros_like(own), jnp.where(own == 0, unused, own)], -1)
    return jnp.sort(jnp.concatenate([forced, jnp.where(between < 0, unused, between + 1)], -1))


def indices(work: Workload) -> jax.Array:
    """A token's own block, the first and random ones between, ascending, or else random keys in a random order.

    Unused slots come last, and point past the end.
    """
    return _indices(work, work.positions)


def visible_keys(work: Workload, lists: jax.Array) -> int:
    """Summed over the tokens and the key heads."""
    counts = np.clip(work.positions[:, None, None] + 1 - np.asarray(lists) * work.block, 0, work.block)
    return int(counts.sum(dtype=np.int64))
