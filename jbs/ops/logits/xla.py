"""Softmax statistics and their gradient in plain JAX, computed a few rows at a time to bound the memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.ops.logits.gradient_terms import LOWEST, DenseTerms, SparseTerms, gather_logits, moments_of

_CHUNK = 2**20  # the most elements in a chunk, unless a single row has more


def logit_moments(logits: jax.Array, temperature: jax.Array, order: int) -> list[jax.Array]:

    def moments(logits: jax.Array, temperature: jax.Array) -> jax.Array:
        logits = logits.astype(jnp.float32)
        row_max = logits.max(-1, keepdims=True, initial=LOWEST)
        sums = moments_of((logits - row_max) / temperature, order)
        return jnp.concatenate([row_max, *(x[..., None] for x in sums)], axis=-1)

    return jnp.split(_by_chunks(moments, logits, temperature), order + 2, axis=-1)


def logit_gradient(logits: jax.Array, terms: DenseTerms, sparse: SparseTerms) -> jax.Array:

    def gradient(logits: jax.Array, terms: DenseTerms, sparse: SparseTerms) -> jax.Array:
        dense = terms.evaluate(logits)
        return sparse.scatter_into(dense, gather_logits(dense, sparse.index) + sparse.values).astype(logits.dtype)

    return _by_chunks(gradient, logits, terms, sparse)


def _by_chunks(fn: Callable[..., jax.Array], logits: jax.Array, *others: Any) -> jax.Array:
    """Applies a function of `[rows, n]` arrays to `[..., n]` arrays whose leading axes broadcast."""
    batch = jnp.broadcast_shapes(*(x.shape[:-1] for x in jax.tree.leaves((logits, others))))
    count = math.prod(batch)
    chunks = -(-count // max(_CHUNK // logits.shape[-1], 1))
    height = -(-count // chunks)

    def chunk(first: jax.Array | int) -> jax.Array:
        def rows_of(x: jax.Array) -> jax.Array:
            flat = jax.lax.collapse(x[None], 0, -1)
            if len(flat) == count:
                return jax.lax.dynamic_slice_in_dim(flat, first, height)
            row_indices = jnp.broadcast_to(jnp.arange(len(flat)).reshape(x.shape[:-1]), batch).ravel()
            return flat[jax.lax.dynamic_slice_in_dim(row_indices, first, height)]

        return fn(*jax.tree.map(rows_of, (logits, *others)))

    if chunks == 1:
        return chunk(0).reshape((*batch, -1))

    def step(index: jax.Array, result: jax.Array) -> jax.Array:
        first = jnp.minimum(index * height, count - height)  # The last chunk overlaps the one before.
        return jax.lax.dynamic_update_slice_in_dim(result, chunk(first), first, 0)

    like = jax.eval_shape(chunk, 0)
    return jax.lax.fori_loop(0, chunks, step, jnp.zeros((count, like.shape[1]), like.dtype)).reshape((*batch, -1))
