"""Walks a range of rows in chunks of bounded size, and sums runs of them in the same order on every platform."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_CHUNK = 2**17  # elements, unless one row has more


def chunk_size(rows: int, parts: int, width: int) -> int:
    """For `rows` rows that are walked in that many parts, each of which costs at least a chunk."""
    return max(min(-(-rows // parts), _CHUNK // width), 1)


def walk(start: Any, stop: Any, size: int, step: Callable[[jax.Array, jax.Array, Any], Any], state: Any) -> Any:
    """Calls `step(places, is_inside, state)` for each chunk of `size` places."""
    # Constant bounds let XLA count places in 16 bits, where ptxas 13.0 gets `min(place, last) == last` wrong.
    start, stop = jax.lax.optimization_barrier((start, stop))

    def chunk(number: jax.Array, state: Any) -> Any:
        places = start + number * size + jnp.arange(size, dtype=jnp.int32)
        return step(jnp.minimum(places, stop - 1), places < stop, state)

    return jax.lax.fori_loop(jnp.int32(0), (stop - start + (size - 1)) // size, chunk, state)


def sum_runs(
    keys: jax.Array,
    start: jax.Array,
    stop: jax.Array,
    size: int,
    terms: Callable[[jax.Array], jax.Array],
    take: Callable[[Any, jax.Array, jax.Array, jax.Array], Any],
    state: Any,
) -> Any:
    """Sums the float32 rows `terms(places)` over each run of equal keys from `start` to `stop`.

    `take(state, places, is_last, sums)` gives the next state. A run's sum is at its last place.
    """
    numbers = jnp.arange(size, dtype=jnp.int32)

    def step(places: jax.Array, is_inside: jax.Array, carried: Any) -> Any:
        state, open_key, open_sum = carried
        own = jnp.where(is_inside, keys[places], -1)
        ranks = jnp.where(is_inside, numbers - jax.lax.cummax(jnp.where(own != jnp.roll(own, 1), numbers, 0)), 0)

        def double(bit: jax.Array, sums: jax.Array) -> jax.Array:
            earlier = sums[jnp.maximum(numbers - (1 << bit), 0)]
            return sums + jnp.where((ranks >= 1 << bit)[:, None], earlier, 0)

        sums = jax.lax.fori_loop(jnp.int32(0), 32 - jax.lax.clz(ranks.max()), double, terms(places))
        sums += jnp.where((own == open_key)[:, None], open_sum, 0)
        is_last = is_inside & ((places + 1 == stop) | (keys[places + 1] != own))
        return take(state, places, is_last, sums), own[-1], sums[-1:]

    width = jax.eval_shape(terms, jnp.zeros(size, jnp.int32)).shape[1]
    return walk(start, stop, size, step, (state, jnp.int32(-1), jnp.zeros((1, width), jnp.float32)))[0]
