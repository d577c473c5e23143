"""Attention on documents, experts and the loss in plain JAX, with cuDNN for attention."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.jobs import sized
from benchmarks.harness.with_jax import cudnn_attention
from examples.llama.packed import Batch

# `jax.lax.ragged_dot` makes a copy of its rows for each expert, so only this many tokens fit at a time.
RAGGED_TOKENS = sized(2048, 128)


@jax.custom_vjp
def moved(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """`x[sources]`, with 0 for a row out of range. `targets` is the inverse, so the gradient needs no scatter."""
    return x.at[sources].get(mode="fill", fill_value=0)


moved.defvjp(
    lambda x, sources, targets: (moved(x, sources, targets), (sources, targets)),
    lambda saved, cotangent: (moved(cotangent, *saved[::-1]), None, None),
)


def _inverse(targets: jax.Array, size: int) -> jax.Array:
    return jnp.full(size, len(targets)).at[targets].set(jnp.arange(len(targets)), mode="drop")


def dense_mask(batch: Batch) -> Callable[..., jax.Array]:
    """`is_causal` lets cuDNN skip the tiles above the diagonal."""
    mask = (batch.documents[:, None] == batch.documents[None])[None, None]
    return lambda q, k, v: cudnn_attention(q[None], k[None], v[None], mask=mask, is_causal=True)[0]


def padded_shape(batch: Batch) -> tuple[int, int]:
    """The least that holds the documents of a concrete batch, in whole tiles."""
    return int(np.sum(batch.positions == 0)), -(-(int(batch.positions.max()) + 1) // 128) * 128


def padded_documents(batch: Batch, shape: tuple[int, int]) -> Callable[..., jax.Array]:
    """Only attention sees the padding, and is told the lengths. The rest of the model keeps the packed tokens."""
    rows = jnp.cumsum(batch.positions == 0) - 1
    slots, lengths = rows * shape[1] + batch.positions, jnp.bincount(rows, length=shape[0])
    tokens = _inverse(slots, shape[0] * shape[1])

    def attend(*qkv: jax.Array) -> jax.Array:
        q, k, v = (moved(x, tokens, slots).reshape(*shape, *x.shape[1:]) for x in qkv)
        out = cudnn_attention(q, k, v, is_causal=True, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
        return moved(out.reshape(-1, *out.shape[2:]), slots, tokens)

    return attend


def _by_expert(
    x: jax.Array, weights: jax.Array, slots: jax.Array, size: int, product: Callable[..., jax.Array], matrices: Any
) -> jax.Array:
    """Moves each of a token's choices to its row among `size`, applies the experts, and adds up the results."""
    (gate, up, down), choices = matrices, _inverse(slots, size)
    rows = moved(x.repeat(weights.shape[1], 0), choices, slots)
    rows = product(jax.nn.silu(product(rows, gate)) * product(rows, up), down)
    return (moved(rows, slots, choices).reshape(*weights.shape, -1) * weights[..., None]).sum(1).astype(x.dtype)


def _sorted_places(experts: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Each choice's place among all, sorted by expert; and the experts' loads."""
    return _inverse(jnp.argsort(experts.ravel()), experts.size), jnp.bincount(experts.ravel(), length=count)


def padded_experts(x: jax.Array, experts: jax.Array, weights: jax.Array, *matrices: jax.Array) -> jax.Array:
    """Each expert has room for twice the even load, and drops the tokens beyond that."""
    count, flat = len(matrices[0]), experts.ravel()
    capacity, (places, loads) = 2 * experts.size // count, _sorted_places(experts, count)
    ranks = places - (loads.cumsum() - loads)[flat]
    slots = jnp.where(ranks < capacity, flat * capacity + ranks, count * capacity)

    def product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
        return (rows.reshape(count, capacity, -1) @ matrix).reshape(len(rows), -1)

    return _by_expert(x, weights, slots, count * capacity, product, matrices)


def ragged_experts(x: jax.Array, experts: jax.Array, weights: jax.Array, *matrices: jax.Array) -> jax.Array:
    @jax.checkpoint
    def of_chunk(chunk: Any) -> jax.Array:
        x, experts, weights = chunk
        places, loads = _sorted_places(experts, len(matrices[0]))
        return _by_expert(x, weights, places, experts.size, lambda *args: jax.lax.ragged_dot(*args, loads), matrices)

    chunks = [array.reshape(-1, RAGGED_TOKENS, array.shape[1]) for array in (x, experts, weights)]
    return jax.lax.map(of_chunk, chunks).reshape(x.shape)


def cross_entropy(hidden: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
    """The logits are stored whole, in bfloat16. Neither pass gathers or scatters, so XLA fuses each into one loop."""

    logits, is_label = (hidden @ head.T).astype(jnp.float32), jnp.arange(len(head))[None] == labels[:, None]
    return (jax.nn.logsumexp(logits, 1) - logits.sum(1, where=is_label)).mean()
