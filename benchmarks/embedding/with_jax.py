"""Times jbs's embedding bags, and plain JAX's."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.embedding import plain_jax
from benchmarks.embedding.workloads import BATCH, EPS, FORWARD, LR, MX4, ROWS, STEP, TABLES, USUAL, WORKLOADS, stacked
from benchmarks.harness import channel, timing
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import compiling, memory_of, normal, record, relative_error
from jbs import embedding, mx4

OPTIMIZER = embedding.rowwise_adagrad(LR, EPS)


def our_step(model: Any, request: embedding.Request, cotangent: jax.Array) -> Any:
    return embedding.lookup(model[0], request), OPTIMIZER.update(*model, request, cotangent)


def record_step(label: Record, step: Callable[..., Any], model: Any, args: Any, expected: Any, part: Any) -> None:
    """Times a step that is given a copy of `model` to change. `expected` is `part` of what the first step gives."""

    def measure() -> dict[str, Any]:
        jitted, held = jax.jit(step, donate_argnums=0), jax.tree.map(jnp.copy, model)

        def call() -> Any:
            nonlocal held
            result, held = jitted(held, *args)
            return result, held

        with compiling(autotuned=label.library != JBS):
            first = jax.block_until_ready(call())
        error, memory = relative_error(part(*first), expected), memory_of(jitted.lower(held, *args).compile())
        return {"seconds": timing.median_seconds(call, jax.block_until_ready), "error": error} | memory

    channel.attempt(label, measure)


def time_plain(name: str, arrays: Sequence[jax.Array], indices: Any, cotangents: Sequence[jax.Array]) -> Any:
    """Tables of one width are stacked, for a single call. Returns the lookups, and the stepped tables and states."""
    if len({x.shape for x in arrays}) == 1:
        arrays, indices, cotangents = [jnp.concatenate(arrays)], [stacked(indices)], [jnp.concatenate(cotangents)]
    indices, model = list(map(jnp.asarray, indices)), [(x, jnp.zeros(len(x))) for x in arrays]
    with compiling(autotuned=True):  # XLA reuses its choices for these references in the forms that are timed.
        pooled = jax.tree.map(jax.jit(plain_jax.reshape_sum), arrays, indices)
        parts = zip(model, indices, cotangents, strict=True)
        stepped = jax.block_until_ready([jax.jit(plain_jax.dense_step)(*pair, *own) for pair, *own in parts])
    for form, lookup in plain_jax.LOOKUPS.items():
        label = Record(f"{name}, {FORWARD}", "JAX", form)
        record(label, lambda *x, fn=lookup: jax.tree.map(fn, *x), (arrays, indices), pooled, autotuned=True)
    for (form, update), lookup in itertools.product(plain_jax.STEPS.items(), plain_jax.LOOKUPS.values()):

        def step(model: Any, indices: Any, cotangents: Any, lookup: Any = lookup, update: Any = update) -> Any:
            parts = list(zip(model, indices, cotangents, strict=True))
            return [lookup(pair[0], own) for pair, own, _ in parts], [update(*pair, *rest) for pair, *rest in parts]

        label = Record(f"{name}, {STEP}", "JAX", f"{form}, {lookup.__name__}")
        record_step(label, step, model, (indices, cotangents), (pooled, stepped), lambda *x: x)
    return [
        [piece for x in each for piece in jnp.split(x, TABLES // len(arrays))]
        for each in (pooled, *zip(*stepped, strict=True))
    ]


def workload(name: str) -> None:
    work = WORKLOADS[name]
    arrays = [normal(seed, (ROWS, width), work.dtype) for seed, width in enumerate(work.widths)]
    cotangents = [normal(TABLES + seed, (BATCH, width), work.dtype) for seed, width in enumerate(work.widths)]
    indices = work.indices()
    pooled, *stepped = time_plain(name, arrays, indices, cotangents)

    tables, pooled = embedding.Tables.from_arrays(arrays), jnp.concatenate(pooled, axis=1)
    request = embedding.Request(jnp.asarray(indices.ravel()), jnp.arange(0, indices.size + 1, work.bag))
    forward, step = (Record(f"{name}, {x}", JBS) for x in (FORWARD, STEP))
    record(forward, embedding.lookup, (tables, request), pooled)
    model, args = (tables, OPTIMIZER.init(tables)), (request, jnp.concatenate(cotangents, axis=1))
    record_step(step, our_step, model, args, (pooled, stepped), lambda y, new: (y, new[0], new[1].sums))
    if name in USUAL:
        packed, lookup = [mx4.quantize(x) for x in arrays], jax.jit(plain_jax.reshape_sum)
        pooled = [lookup(mx4.dequantize(q), own) for q, own in zip(packed, indices, strict=True)]
        args = embedding.Tables.from_arrays(packed), request
        record(forward._replace(form=MX4), embedding.lookup, args, jnp.concatenate(pooled, axis=1))
