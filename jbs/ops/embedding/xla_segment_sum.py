"""A segment sum in plain JAX that works in chunks of bounded size, and adds in the same order on every platform."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_CHUNK = 2**17  # the most elements in a chunk, unless a single row has more


class Ranges(NamedTuple):
    """Ranges of positions, which one loop takes `size` positions at a time. No chunk spans two ranges."""

    starts: jax.Array
    stops: jax.Array
    size: int


class Chunk(NamedTuple):
    range: jax.Array  # its index
    positions: jax.Array  # [size]: past the range's end, its last position repeats
    is_inside: jax.Array


def chunk_size(rows: int, parts: int, width: int) -> int:
    """The rows in a chunk, when `rows` rows are processed as `parts` ranges that each cost at least one chunk."""
    return max(min(-(-rows // parts), _CHUNK // width), 1)


def for_each_chunk(ranges: Ranges, step: Callable[[Chunk, Any], Any], state: Any) -> Any:
    """Folds `step(chunk, state)` over the chunks of each range in turn."""
    # Constant bounds let XLA hold positions in 16 bits, where ptxas 13.0 miscompiles `min(i, last) == last`.
    starts, stops = jax.lax.optimization_barrier(ranges[:2])
    counts = (stops - starts + (ranges.size - 1)) // ranges.size
    ends = jnp.cumsum(counts, dtype=jnp.int32)

    def chunk(index: jax.Array, state: Any) -> Any:
        which = (ends <= index).sum(dtype=jnp.int32)
        first = starts[which] + (index - (ends - counts)[which]) * ranges.size
        positions = first + jnp.arange(ranges.size, dtype=jnp.int32)
        return step(Chunk(which, jnp.minimum(positions, stops[which] - 1), positions < stops[which]), state)

    return jax.lax.fori_loop(jnp.int32(0), ends[-1], chunk, state)


def segment_sum(
    keys: jax.Array,
    ranges: Ranges,
    width: int,
    load_rows: Callable[[Chunk], jax.Array],
    store: Callable[[Any, Chunk, jax.Array, jax.Array], Any],
    state: Any,
) -> Any:
    """Sums the float32 `[size, width]` rows `load_rows(chunk)` over each segment of equal keys in the ranges.

    No key may be in two ranges. Each chunk is summed by a segmented Hillis-Steele scan, and an unfinished segment
    carries over to the next chunk. `store(state, chunk, is_last, sums)` returns the next state. A segment's sum is at
    its last position.
    """
    lanes = jnp.arange(ranges.size, dtype=jnp.int32)

    def step(chunk: Chunk, carry: Any) -> Any:
        (which, positions, is_inside), (state, carry_key, carry_sum) = chunk, carry
        chunk_keys = jnp.where(is_inside, keys[positions], -1)
        ranks = jnp.where(
            is_inside, lanes - jax.lax.cummax(jnp.where(chunk_keys != jnp.roll(chunk_keys, 1), lanes, 0)), 0
        )

        def scan_step(bit: jax.Array, sums: jax.Array) -> jax.Array:
            earlier = sums[jnp.maximum(lanes - (1 << bit), 0)]
            return sums + jnp.where((ranks >= 1 << bit)[:, None], earlier, 0)

        sums = jax.lax.fori_loop(jnp.int32(0), 32 - jax.lax.clz(ranks.max()), scan_step, load_rows(chunk))
        sums += jnp.where((chunk_keys == carry_key)[:, None], carry_sum, 0)
        is_last = is_inside & ((positions + 1 == ranges.stops[which]) | (keys[positions + 1] != chunk_keys))
        return store(state, chunk, is_last, sums), chunk_keys[-1], sums[-1:]

    return for_each_chunk(ranges, step, (state, jnp.int32(-1), jnp.zeros((1, width), jnp.float32)))[0]
