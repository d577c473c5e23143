"""Arranges the tokens as rows: one list for each weight of a batch, with the rows that need work moved to the front."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base.checks import Shape
from jbs.core.backends import Backend
from jbs.ops.output_layer import config


def for_each_layer(fn: Callable[[Any, Any], tuple[Any, Any]], batch: Shape, layers: Any, rows: Any) -> tuple[Any, Any]:
    """Calls `fn(layer's arrays, rows' arrays)` once for each entry of `batch`.

    Args:
        fn: Returns two pytrees: of arrays that have the rows as their first axis, and of any others.
        batch: Has size 1 along the axes that become rows.
        layers: A pytree of arrays whose leading axes broadcast to `batch`.
        rows: A pytree of `[..., n]` arrays whose leading axes broadcast together, and with `batch`.

    Returns:
        The first pytree with the joint batch axes in place of the rows, and the second with the axes of `batch`.
    """
    joint, rank = jnp.broadcast_shapes(batch, *(x.shape[:-1] for x in jax.tree.leaves(rows))), len(batch)
    order, count = sorted(range(rank), key=lambda axis: batch[axis] == 1), math.prod(batch)

    def as_rows(x: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, (*joint, x.shape[-1])).transpose(*order, rank)
        return x.reshape(count, math.prod(joint) // count, x.shape[-1])

    def as_tokens(x: jax.Array) -> jax.Array:
        return x.reshape(*(joint[axis] for axis in order), x.shape[-1]).transpose(*np.argsort(order), rank)

    def call(entry: Any, own_rows: Any) -> Any:
        index = [entry // math.prod(batch[axis + 1 :]) for axis in range(rank)]
        return fn(jax.tree.map(lambda x: x[*(at % n for at, n in zip(index, x.shape, strict=False))], layers), own_rows)

    rows = jax.tree.map(as_rows, rows)
    if count == 1:
        per_row, per_layer = jax.tree.map(lambda x: x[None], call(0, jax.tree.map(lambda x: x[0], rows)))
    else:
        per_row, per_layer = jax.lax.map(lambda args: call(*args), (jnp.arange(count, dtype=jnp.int32), rows))
    return jax.tree.map(as_tokens, per_row), jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), per_layer)


class Compaction(NamedTuple):
    """A list of the rows that are used, in order."""

    rows: jax.Array  # followed by the number of rows, which names none
    positions: jax.Array  # each row's place in that list, or the number of rows if it is not used
    length: jax.Array

    @classmethod
    def of(cls, is_used: jax.Array) -> "Compaction":
        total, counts = len(is_used), jnp.cumsum(is_used, dtype=jnp.int32)
        positions = jnp.where(is_used, counts - 1, total)
        rows = jnp.full(total, total, jnp.int32).at[positions].set(jnp.arange(total, dtype=jnp.int32), mode="drop")
        return cls(rows, positions, counts[-1])

    def chunk(self, first: jax.Array, count: jax.Array, size: int) -> jax.Array:
        """`count` rows of the list from `first` on, padded to `size`."""
        lanes = jnp.arange(size, dtype=jnp.int32)
        return jnp.where(lanes < count, self.rows.at[first + lanes].get(mode="clip"), len(self.rows))


def for_each_chunk[State](
    backend: Backend, step: Callable[[jax.Array, State], State], state: State, chunks: jax.Array, *, most: int
) -> State:
    """Applies `state = step(chunk, state)` for at least `chunks` chunks. Any further ones must have no rows.

    The GPU idles whenever the host reads a traced number of steps, and the host cannot launch later work until then.
    So the steps are launched in rounds of a fixed length, and the number is read only if one round may not be enough.
    """
    rounds = most if backend == "xla" else -(-most // config.CHUNKS_PER_ROUND)
    length = -(-most // rounds)

    def steps(number: jax.Array, state: State) -> State:
        return jax.lax.fori_loop(0, length, lambda chunk, state: step(jnp.int32(number * length + chunk), state), state)

    return steps(jnp.int32(0), state) if rounds == 1 else jax.lax.fori_loop(0, -(-chunks // length), steps, state)


def take(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Gives 0 for a row that is out of range."""
    return x.at[rows].get(mode="fill", fill_value=0)


def put(x: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    return x.at[rows].set(values.astype(x.dtype), mode="drop", unique_indices=True)
