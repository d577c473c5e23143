"""Times jbs's attention and cuDNN's on a GPU, in bfloat16. Results are checked on the last head."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.attention.workloads import (
    ANY_ORDER,
    DOCUMENTS,
    ERRORS,
    HEADS,
    LONG,
    PASSES,
    WINDOW,
    WORKLOADS,
    Workload,
    document_ids,
)
from benchmarks.common import Record, measure
from benchmarks.jax_side import device_copy, normal, on_a_gpu, record, relative_error
from jbs import masks

DTYPE = jnp.bfloat16
CUDNN_OPTIONS = {"causal": {}, "window": {"local_window_size": (WINDOW - 1, 0)}}


def cudnn(q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn", **options)


def passes(attend: Callable[..., jax.Array]) -> list[Callable[..., Any]]:
    """Each of `PASSES` as a function of q, k, v, a cotangent and whatever else `attend` takes."""
    return [
        lambda q, k, v, g, *rest: attend(q, k, v, *rest),
        lambda q, k, v, g, *rest: jax.vjp(lambda *qkv: attend(*qkv, *rest), q, k, v)[1](g),
    ]


@functools.partial(jax.jit, static_argnums=2)
def dense(heads: Sequence[jax.Array], visible: jax.Array, dtype: Any = jnp.float32) -> list[Any]:
    """The results of `PASSES` for one head's `[tokens, size]` q, k, v and cotangent."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return jax.nn.softmax(jnp.where(visible, q @ k.T * q.shape[-1] ** -0.5, -jnp.inf)) @ v

    return [fn(*(x.astype(dtype) for x in heads)) for fn in passes(attend)]


def last_head(arrays: Any, start: int = 0) -> Any:
    return jax.tree.map(lambda x: x[-1, start:, -1], arrays)


def last_group(arrays: Sequence[jax.Array], visible: jax.Array, group: int) -> list[Any]:
    """The results of `PASSES` for the last head, whose keys and values serve `group` query heads."""
    q, k, v, g = (x[-1] for x in arrays)
    each = [dense([q[:, head], k[:, -1], v[:, -1], g[:, head]], visible) for head in range(-group, 0)]
    dq, dk, dv = zip(*(gradients for _, gradients in each), strict=True)
    return [each[-1][0], (dq[-1], sum(dk), sum(dv))]


def inputs(batch: int, length: int, size: int, heads: Sequence[int] = (HEADS,) * 4) -> list[jax.Array]:
    return [normal(seed, (batch, length, count, size), DTYPE) for seed, count in enumerate(heads)]


def mask_of(work: Workload) -> masks.Mask:
    if work.block:
        return masks.blocks(jbs.Layout.from_mask(work.blocks, work.block))
    if work.kind == "documents":
        return masks.causal() & masks.segments(document_ids(work.length))
    return masks.causal() if work.kind == "causal" else masks.window(WINDOW - 1)


def workload(work: Workload) -> None:
    arrays, index = inputs(work.batch, work.length, work.size, work.head_counts), jnp.arange(work.length)
    visible = work.sees(jnp.asarray)(index[:, None], index)
    expected = last_group(arrays, visible, work.group)
    products = 4 * work.batch * work.heads * work.size * int(visible.sum())

    def time(library: str, attend: Callable[..., jax.Array], names: Sequence[str | None] = PASSES) -> None:
        for name, fn, wanted, factor in zip(names, passes(attend), expected, (1, 3.5), strict=True):
            if name:
                record(library, f"{work.name}, {name}", fn, arrays, wanted, part=last_head, amount=factor * products)

    ours = functools.partial(jbs.attention, mask=mask_of(work))
    time("jbs", ours)
    with jbs.use_backend("portable"):
        time("portable", ours)
    if work.kind in CUDNN_OPTIONS:
        time("jbs", functools.partial(ours, reproducible=False), (None, ANY_ORDER))
        time("cuDNN", functools.partial(cudnn, **CUDNN_OPTIONS[work.kind]))


def new_ids() -> None:
    """Each call gets the next of eight orders of the documents."""
    arrays = inputs(DOCUMENTS.batch, DOCUMENTS.length, DOCUMENTS.size)
    orders = [jnp.asarray(document_ids(DOCUMENTS.length, shuffle)) for shuffle in range(8)]
    expected = dense(last_head(arrays), jnp.tril(orders[0][:, None] == orders[0]))
    steps = map(jax.jit, passes(lambda q, k, v, ids: jbs.attention(q, k, v, masks.segments(ids), is_causal=True)))
    for name, step, wanted in zip(PASSES, steps, expected, strict=True):
        call, stream = functools.partial(step, *arrays), itertools.cycle(orders)
        _, seconds, first = measure(lambda: call(next(stream)), jax.block_until_ready)  # noqa: B023
        if step._cache_size() != 1:
            raise AssertionError("new ids compiled the step again")
        Record("jbs", f"new ids, {name}", seconds, first, relative_error(last_head(call(orders[0])), wanted)).emit()


def long_context(length: int) -> None:
    """The check covers the last documents. `amount` is the peak memory."""
    arrays, ids = [jnp.tile(x, (1, length // LONG[0], 1, 1)) for x in inputs(1, LONG[0], 128)], document_ids(length)
    part = functools.partial(last_head, start=int(np.searchsorted(ids, ids[-1] - 2)))
    tail = ids[ids >= ids[-1] - 2]
    expected = dense(part(arrays), np.triu(np.tril(tail[:, None] == tail), 1 - WINDOW))[1]
    step = passes(lambda q, k, v, ids: jbs.attention(q, k, v, masks.window(WINDOW - 1) & masks.segments(ids)))[1]
    memory = jax.jit(step).lower(*arrays, ids).compile().memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    record("jbs", f"long context, {length}", step, (*arrays, jnp.asarray(ids)), expected, part=part, amount=peak)


def decoding(batch: int = 8, keys: int = 131072) -> None:
    q = normal(0, (batch, 1, 32, 128), DTYPE)
    k, v = (normal(seed, (batch, keys, 8, 128), DTYPE) for seed in (1, 2))
    expected = dense(last_head([q, k, v, q]), True)[0]

    def step(q: jax.Array, k: jax.Array, v: jax.Array, position: jax.Array) -> jax.Array:
        return jbs.attention(q, k, v, is_causal=True, q_offset=position)

    record("jbs", "decoding", step, (q, k, v, jnp.full(batch, keys - 1)), expected, part=last_head, amount=2 * k.nbytes)


def errors(length: int = 4096) -> None:
    """Causal attention against float64."""
    arrays = inputs(1, length, 128)
    with jax.enable_x64():
        expected = jax.tree.leaves(jax.device_get(dense(last_head(arrays), np.tri(length, dtype=bool), jnp.float64)))
    for library, attend in {"jbs": functools.partial(jbs.attention, is_causal=True), "cuDNN": cudnn}.items():
        results = jax.tree.leaves([last_head(jax.jit(fn)(*arrays)) for fn in passes(attend)])
        for name, result, wanted in zip(ERRORS, results, expected, strict=True):
            error = np.linalg.norm(np.asarray(result, np.float64) - wanted) / np.linalg.norm(wanted)
            Record(library, f"error of {name}", 0, 0, float(error)).emit()


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")  # Several 12 GiB results are in flight.
    with on_a_gpu():
        for work in WORKLOADS:
            workload(work)
            if work is DOCUMENTS:
                new_ids()
        errors()
        device_copy()
        decoding()
        normal.cache_clear()
        for length in LONG:
            long_context(length)


if __name__ == "__main__":
    main()
