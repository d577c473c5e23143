"""A segment sum in plain JAX that works in chunks of bounded size, and adds in the same order on every platform."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_CHUNK = 2**17  # the most elements in a chunk, unless a single row has more


def chunk_size(rows: int, parts: int, width: int) -> int:
    """The rows in a chunk, when `rows` rows are processed as `parts` ranges that each cost at least one chunk."""
    return max(min(-(-rows // parts), _CHUNK // width), 1)


def for_each_chunk(
    start: Any, stop: Any, size: int, step: Callable[[jax.Array, jax.Array, Any], Any], state: Any
) -> Any:
    """Folds `step(positions, is_inside, state)` over the range from `start` to `stop`, `size` positions at a time."""
    # Constant bounds let XLA hold positions in 16 bits, where ptxas 13.0 miscompiles `min(i, last) == last`.
    start, stop = jax.lax.optimization_barrier((start, stop))

    def chunk(index: jax.Array, state: Any) -> Any:
        positions = start + index * size + jnp.arange(size, dtype=jnp.int32)
        return step(jnp.minimum(positions, stop - 1), positions < stop, state)

    return jax.lax.fori_loop(jnp.int32(0), (stop - start + (size - 1)) // size, chunk, state)


def segment_sum(
    keys: jax.Array,
    start: jax.Array,
    stop: jax.Array,
    size: int,
    load_rows: Callable[[jax.Array], jax.Array],
    store: Callable[[Any, jax.Array, jax.Array, jax.Array], Any],
    state: Any,
) -> Any:
    """Sums the float32 rows `load_rows(positions)` over each segment of equal keys, from `start` to `stop`.

    Each chunk is summed by a segmented Hillis-Steele scan, and an unfinished segment carries over to the next chunk.
    `store(state, positions, is_last, sums)` returns the next state. A segment's sum is at its last position.
    """
    lanes = jnp.arange(size, dtype=jnp.int32)

    def step(positions: jax.Array, is_inside: jax.Array, carry: Any) -> Any:
        state, carry_key, carry_sum = carry
        chunk_keys = jnp.where(is_inside, keys[positions], -1)
        ranks = jnp.where(
            is_inside, lanes - jax.lax.cummax(jnp.where(chunk_keys != jnp.roll(chunk_keys, 1), lanes, 0)), 0
        )

        def scan_step(bit: jax.Array, sums: jax.Array) -> jax.Array:
            earlier = sums[jnp.maximum(lanes - (1 << bit), 0)]
            return sums + jnp.where((ranks >= 1 << bit)[:, None], earlier, 0)

        sums = jax.lax.fori_loop(jnp.int32(0), 32 - jax.lax.clz(ranks.max()), scan_step, load_rows(positions))
        sums += jnp.where((chunk_keys == carry_key)[:, None], carry_sum, 0)
        is_last = is_inside & ((positions + 1 == stop) | (keys[positions + 1] != chunk_keys))
        return store(state, positions, is_last, sums), chunk_keys[-1], sums[-1:]

    width = jax.eval_shape(load_rows, jnp.zeros(size, jnp.int32)).shape[1]
    return for_each_chunk(start, stop, size, step, (state, jnp.int32(-1), jnp.zeros((1, width), jnp.float32)))[0]
