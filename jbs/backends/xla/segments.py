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

    def step(places: jax.Array, is_inside: jax.Array, carried: Any) -> Any:
        state, open_key, open_sum = carried
        own = jnp.where(is_inside, keys[places], -1)

        def continues(distance: jax.Array) -> jax.Array:
            return is_inside & (jnp.arange(size, dtype=jnp.int32) >= distance) & (jnp.roll(own, distance) == own)

        def double(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            distance, sums = pair
            earlier = sums[jnp.maximum(jnp.arange(size, dtype=jnp.int32) - distance, 0)]
            return 2 * distance, sums + jnp.where(continues(distance)[:, None], earlier, 0)

        _, sums = jax.lax.while_loop(lambda pair: continues(pair[0]).any(), double, (jnp.int32(1), terms(places)))
        sums += jnp.where((own == open_key)[:, None], open_sum, 0)
        is_last = is_inside & ((places + 1 == stop) | (keys[places + 1] != own))
        return take(state, places, is_last, sums), own[-1], sums[-1:]

    width = jax.eval_shape(terms, jnp.zeros(size, jnp.int32)).shape[1]
    return walk(start, stop, size, step, (state, jnp.int32(-1), jnp.zeros((1, width), jnp.float32)))[0]
