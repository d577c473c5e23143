"""Embedding bags and row-wise Adagrad in plain JAX, for one table and `[bags, length]` indices."""

import jax
import jax.numpy as jnp

from benchmarks.embedding.workloads import EPS, LR

type Pair = tuple[jax.Array, jax.Array]


def reshape_sum(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table[indices].sum(1, dtype=jnp.float32).astype(table.dtype)


def segment_sum(table: jax.Array, indices: jax.Array) -> jax.Array:
    bags = jnp.arange(indices.size) // indices.shape[1]
    return jax.ops.segment_sum(table[indices.ravel()], bags, len(indices), indices_are_sorted=True)


def dense_step(table: jax.Array, state: jax.Array, indices: jax.Array, cotangent: jax.Array) -> Pair:
    """With a gradient as large as the table."""
    gradient = jnp.zeros(table.shape).at[indices].add(cotangent[:, None].astype(jnp.float32))
    state += jnp.square(gradient).mean(1)
    return (table - LR * gradient / (jnp.sqrt(state) + EPS)[:, None]).astype(table.dtype), state


def sorted_step(table: jax.Array, state: jax.Array, indices: jax.Array, cotangent: jax.Array) -> Pair:
    """Sorts the indices, and sums each row's gradient in a slot of its own."""
    bags = jnp.arange(indices.size) // indices.shape[1]
    keys, bags = jax.lax.sort((indices.ravel().astype(jnp.uint32), bags), num_keys=1)
    slots = jnp.cumsum(jnp.diff(keys, prepend=keys[0]) != 0)
    gradient = jax.ops.segment_sum(cotangent[bags].astype(jnp.float32), slots, len(keys), indices_are_sorted=True)
    return _step_rows(table, state, jnp.full(len(keys), len(table), keys.dtype).at[slots].set(keys), gradient)


def elected_step(table: jax.Array, state: jax.Array, indices: jax.Array, cotangent: jax.Array) -> Pair:
    """With no sort: one of a row's uses is elected to collect its gradient."""
    positions = jnp.arange(indices.size).reshape(indices.shape)
    slots = jnp.zeros(len(table), jnp.int32).at[indices].set(positions)[indices]
    gradient = jnp.zeros((indices.size, table.shape[1])).at[slots].add(cotangent[:, None].astype(jnp.float32))
    return _step_rows(table, state, jnp.where(slots == positions, indices, len(table)).ravel(), gradient)


def _step_rows(table: jax.Array, state: jax.Array, rows: jax.Array, gradient: jax.Array) -> Pair:
    """The rows differ, but for those past the end."""
    state = state.at[rows].add(jnp.square(gradient).mean(1), mode="drop", unique_indices=True)
    change = -LR * gradient / (jnp.sqrt(state[rows]) + EPS)[:, None]
    return table.at[rows].add(change.astype(table.dtype), mode="drop", unique_indices=True), state


LOOKUPS = {"reshape and sum": reshape_sum, "segment_sum": segment_sum}
STEPS = {"dense": dense_step, "sorted": sorted_step, "elected": elected_step}
