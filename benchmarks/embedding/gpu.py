"""Times jbs's embedding bags and MX4, and plain JAX's, on a GPU."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jbs
from benchmarks.common import Record, measure
from benchmarks.embedding import plain, workloads
from benchmarks.embedding.workloads import BAG, BATCH, EPS, FORWARD, LR, ROWS, STEP, TABLES, WIDTH, name
from benchmarks.jax_side import device_copy, on_a_gpu, record, relative_error
from jbs import embedding, mx4

OPTIMIZER = embedding.rowwise_adagrad(LR, EPS)
MX4_CHECKED = 64  # the last rows, which are compared with the xla backend


def normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def our_step(model: Any, request: embedding.Request, cotangent: jax.Array) -> Any:
    return embedding.lookup(model[0], request), OPTIMIZER.update(*model, request, cotangent)


def record_step(library: str, case: str, step: Callable[..., Any], model: Any, args: Any, sums: Any, part: Any) -> None:
    """Times a step that is given a copy of `model` to change. `sums` is `part` of what the first step should give."""
    jitted, held = jax.jit(step, donate_argnums=0), [jax.tree.map(jnp.copy, model)]

    def call() -> Any:
        result, held[0] = jitted(held[0], *args)
        return result, held[0]

    error = relative_error(part(*call()), sums)
    _, seconds, _ = measure(call, jax.block_until_ready)
    temporaries = jitted.lower(held[0], *args).compile().memory_analysis().temp_size_in_bytes
    Record(library, name(STEP, case), seconds, 0, error, temporaries=temporaries).emit()


def time_plain(case: str, arrays: Sequence[jax.Array], indices: Any, cotangents: Sequence[jax.Array]) -> Any:
    """Tables of one width are stacked, for a single call. Returns the lookups, and the stepped tables and states."""
    if len({x.shape for x in arrays}) == 1:
        arrays, indices = [jnp.concatenate(arrays)], [workloads.stacked(indices)]
        cotangents = [jnp.concatenate(cotangents)]
    indices, model = list(map(jnp.asarray, indices)), [(x, jnp.zeros(len(x))) for x in arrays]
    pooled = jax.tree.map(jax.jit(plain.reshape_sum), arrays, indices)
    stepped = [jax.jit(plain.dense_step)(*pair, *own) for pair, *own in zip(model, indices, cotangents, strict=True)]
    for library, lookup in plain.LOOKUPS.items():
        record(library, name(FORWARD, case), lambda *x, fn=lookup: jax.tree.map(fn, *x), (arrays, indices), pooled)
    for (library, update), lookup in itertools.product(plain.STEPS.items(), plain.LOOKUPS.values()):

        def step(model: Any, indices: Any, cotangents: Any, lookup: Any = lookup, update: Any = update) -> Any:
            parts = list(zip(model, indices, cotangents, strict=True))
            return [lookup(pair[0], own) for pair, own, _ in parts], [update(*pair, *rest) for pair, *rest in parts]

        record_step(
            f"{library}, {lookup.__name__}", case, step, model, (indices, cotangents), (pooled, stepped), lambda *x: x
        )
    return [
        [piece for x in each for piece in jnp.split(x, TABLES // len(arrays))]
        for each in (pooled, *zip(*stepped, strict=True))
    ]


def workload(case: str, alpha: float, widths: Sequence[int], dtype: str, bag: int) -> None:
    arrays = [normal(seed, (ROWS, width), dtype) for seed, width in enumerate(widths)]
    cotangents = [normal(TABLES + seed, (BATCH, width), dtype) for seed, width in enumerate(widths)]
    indices = workloads.indices(alpha, bag)
    pooled, *stepped = time_plain(case, arrays, indices, cotangents)

    tables, pooled = embedding.Tables.from_arrays(arrays), jnp.concatenate(pooled, axis=1)
    request = embedding.Request(jnp.asarray(indices.ravel()), jnp.arange(0, indices.size + 1, bag))
    record("jbs", name(FORWARD, case), embedding.lookup, (tables, request), pooled)
    model, args = (tables, OPTIMIZER.init(tables)), (request, jnp.concatenate(cotangents, axis=1))
    record_step("jbs", case, our_step, model, args, (pooled, stepped), lambda y, new: (y, new[0], new[1].sums))
    if case in workloads.DISTRIBUTIONS:
        packed = [mx4.quantize(x) for x in arrays]
        pooled = [jax.jit(plain.reshape_sum)(mx4.dequantize(q), own) for q, own in zip(packed, indices, strict=True)]
        args = embedding.Tables.from_arrays(packed), request
        record("jbs, MX4", name(FORWARD, case), embedding.lookup, args, jnp.concatenate(pooled, axis=1))


def conversions(dtype: str) -> None:
    x = normal(0, workloads.MX4_SHAPE, dtype)
    with jbs.use_backend("xla"):
        packed = mx4.quantize(x[-MX4_CHECKED:])
        restored = mx4.dequantize(packed, dtype)
    q = mx4.quantize(x)
    facts = {"part": lambda y: jax.tree.map(lambda leaf: leaf[-MX4_CHECKED:], y), "amount": x.nbytes + q.packed.nbytes}
    record("jbs", name("quantize", dtype), mx4.quantize, (x,), packed, **facts)
    record("jbs", name("dequantize", dtype), lambda q: mx4.dequantize(q, dtype), (q,), restored, **facts)


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")  # Many results are in flight.
    with on_a_gpu():
        device_copy()
        for dtype in workloads.MX4_DTYPES:
            conversions(dtype)
        for case, alpha in workloads.DISTRIBUTIONS.items():
            workload(case, alpha, (WIDTH,) * TABLES, "float32", BAG)
        for case, shape in workloads.OTHERS.items():
            workload(case, 1.0, *shape)


if __name__ == "__main__":
    main()
