"""One step of decoding, on pages or on a cache that is padded to the longest sequence."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.jobs import sized
from benchmarks.harness.with_jax import cudnn_attention
from benchmarks.llm.models import LLAMA_1B as CONFIG
from benchmarks.paged.workloads import RAGGED, WORKLOADS, Workload
from examples.llama import paged

LONGEST = sized(8192, 64)  # A padded cache for longer sequences would not fit beside the paged one.
LENGTHS = np.minimum(WORKLOADS[RAGGED].calls[0], LONGEST).astype(np.int32)
PAGES = Workload((tuple(LENGTHS),), heads=CONFIG.heads, key_heads=CONFIG.kv_heads, size=CONFIG.head_size)


def batch() -> paged.Batch:
    tokens = np.random.default_rng(0).integers(CONFIG.vocabulary, size=len(LENGTHS), dtype=np.int32)
    return jax.device_put(paged.Batch(tokens, LENGTHS - 1, PAGES.table, LENGTHS, None))


def random_pools() -> list[tuple[jax.Array, jax.Array]]:
    """The keys and the values of each layer."""
    shape = PAGES.slots_shape[0] // PAGES.page, PAGES.page, *PAGES.slots_shape[1:]
    keys = jax.random.split(jax.random.key(1, impl="rbg"), (CONFIG.layers, 2))
    return [tuple(jax.random.normal(key, shape, jnp.bfloat16) for key in pair) for pair in keys]


@jax.jit
def padded(pool: jax.Array) -> jax.Array:
    return pool[PAGES.table].reshape(len(LENGTHS), -1, *pool.shape[2:])


def on_padded_cache(
    folds: bool, cache: Any, q: jax.Array, k: jax.Array, v: jax.Array, batch: paged.Batch
) -> tuple[jax.Array, Any]:
    """If it `folds`, the query heads that share a key head go to cuDNN as that head's tokens."""
    at = jnp.arange(len(q)), batch.positions
    cache = tuple(x.at[at].set(row, unique_indices=True) for x, row in zip(cache, (k, v), strict=True))
    q = q.reshape(len(q), CONFIG.kv_heads, -1, CONFIG.head_size).swapaxes(1, 2) if folds else q[:, None]
    lengths = {"query_seq_lengths": jnp.full(len(q), q.shape[1]), "key_value_seq_lengths": batch.kv_lengths}
    return cudnn_attention(q, *cache, **lengths).swapaxes(1, 2), cache


# Each takes the place of `paged.append_and_attend`.
PADDED = {
    "one query": functools.partial(on_padded_cache, False),
    "a group as queries": functools.partial(on_padded_cache, True),
}
