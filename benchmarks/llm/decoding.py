"""One step of decoding, on pages or on a cache that is padded to the longest sequence."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.harness.jobs import sized
from benchmarks.harness.with_jax import cudnn_attention
from benchmarks.llm.models import LLAMA_1B as CONFIG
from benchmarks.paged.workloads import RAGGED, WORKLOADS, Workload
from examples.llama import model, paged
from examples.llama.model import Weights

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


def unstacked(weights: Weights) -> Weights:
    return weights | {"layers": [{name: x[i] for name, x in weights["layers"].items()} for i in range(CONFIG.layers)]}


def on_pages(cache: Any, q: jax.Array, new: Any, batch: paged.Batch) -> tuple[jax.Array, Any]:
    cache = tuple(jbs.append_to_pages(*x, batch.page_table, batch.kv_lengths) for x in zip(cache, new, strict=True))
    return jbs.paged_attention(q, *cache, batch.page_table, batch.kv_lengths), cache


def on_padded_cache(folds: bool, cache: Any, q: jax.Array, new: Any, batch: paged.Batch) -> tuple[jax.Array, Any]:
    """If it `folds`, the query heads that share a key head go to cuDNN as that head's tokens."""
    at = jnp.arange(len(q)), batch.positions
    cache = tuple(x.at[at].set(row, unique_indices=True) for x, row in zip(cache, new, strict=True))
    q = q.reshape(len(q), CONFIG.kv_heads, -1, CONFIG.head_size).swapaxes(1, 2) if folds else q[:, None]
    lengths = {"query_seq_lengths": jnp.full(len(q), q.shape[1]), "key_value_seq_lengths": batch.kv_lengths}
    return cudnn_attention(q, *cache, **lengths).swapaxes(1, 2), cache


def unrolled(attend: Callable[..., Any], weights: Weights, caches: Any, batch: paged.Batch) -> tuple[jax.Array, Any]:
    """Each layer has arrays of its own, because XLA would copy a padded cache to slice it in a `scan`."""
    x, rotation, updated = weights["embedding"][batch.tokens], model.rotation_at(CONFIG, batch.positions), []
    for w, cache in zip(weights["layers"], caches, strict=True):
        q, *new = model.before_attention(CONFIG, w, x, rotation)
        attended, cache = attend(cache, q, new, batch)
        x = model.after_attention(CONFIG, w, x, attended)
        updated.append(cache)
    x = model.rms_norm(x, weights["norm"], CONFIG.norm_epsilon)
    return jnp.matmul(x, model.head(CONFIG, weights).T, preferred_element_type=jnp.float32), updated


PAGED, SCANNED = functools.partial(unrolled, on_pages), functools.partial(paged.forward, CONFIG)
PADDED = {
    form: functools.partial(unrolled, functools.partial(on_padded_cache, folds))
    for form, folds in {"one query": False, "a group as queries": True}.items()
}
