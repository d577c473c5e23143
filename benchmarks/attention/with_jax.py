"""Times jbs's attention in turns with its closest peers, in bfloat16. Results are checked on the last head."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.attention.workloads import (
    ANY_ORDER,
    CUDNN,
    DECODING,
    ERRORS,
    FLASH,
    HEADS,
    LONG,
    PASSES,
    REFERENCE_ROWS,
    SHORT_DECODING,
    TOKAMAX,
    WINDOW,
    WORKLOADS,
    Workload,
    document_ids,
)
from benchmarks.harness import channel, timing
from benchmarks.harness.guest import Guest
from benchmarks.harness.jobs import sized
from benchmarks.harness.results import ALONE, JBS, PORTABLE, Record
from benchmarks.harness.with_jax import contender, cudnn_attention, normal, portable, record, relative_error
from jbs import masks

CUDNN_OPTIONS = {"causal": {}, "full": {"is_causal": False}, "window": {"local_window_size": (WINDOW - 1, 0)}}

cudnn = functools.partial(cudnn_attention, is_causal=True)


def passes(attend: Callable[..., jax.Array], learns: bool = False) -> list[Callable[..., Any]]:
    """Each of `PASSES` as a function of q, k, v, a cotangent and whatever else `attend` takes.

    With `learns`, those other arguments get gradients too.
    """

    def gradients(q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, *rest: Any) -> Any:
        learned, fixed = (rest, ()) if learns else ((), rest)
        return jax.vjp(lambda *args: attend(*args, *fixed), q, k, v, *learned)[1](g)

    return [lambda q, k, v, g, *rest: attend(q, k, v, *rest), gradients]


@functools.partial(jax.jit, static_argnums=2)
def dense(heads: Sequence[jax.Array], visible: jax.Array, dtype: Any = jnp.float32) -> list[Any]:
    """The results of `PASSES` for one head's `[tokens, size]` q, k, v and cotangent."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        @jax.checkpoint
        def row(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
            query, sees = inputs
            return jax.nn.softmax(jnp.where(sees, k @ query * len(query) ** -0.5, -jnp.inf)) @ v

        return jax.lax.map(row, (q, visible), batch_size=min(len(q), REFERENCE_ROWS))

    return [fn(*(x.astype(dtype) for x in heads)) for fn in passes(attend)]


def last_head(arrays: Any, start: int = 0) -> Any:
    return jax.tree.map(lambda x: x[-1, start:, -1], arrays)


def last_group(arrays: Sequence[jax.Array], visible: jax.Array, group: int) -> list[Any]:
    """The results of `PASSES` for the last head, whose keys and values serve `group` query heads."""
    q, k, v, g = (x[-1] for x in arrays)
    each = [dense([q[:, head], k[:, -1], v[:, -1], g[:, head]], visible) for head in range(-group, 0)]
    dq, dk, dv = zip(*(gradients for _, gradients in each), strict=True)
    return [each[-1][0], (dq[-1], sum(dk), sum(dv))]


def inputs(batch: int, length: int, size: int) -> list[jax.Array]:
    return [normal(seed, (batch, length, HEADS, size)) for seed in range(4)]


def operands(work: Workload) -> list[jax.Array]:
    return [normal(seed, (work.batch, work.length, *shape)) for seed, shape in enumerate(work.head_shapes)]


def mask_of(work: Workload) -> masks.Mask | None:
    if work.block:
        return masks.blocks(jbs.Layout.from_mask(work.blocks, work.block))
    if work.kind == "documents":
        return masks.causal() & masks.segments(document_ids(work.length))
    return {"causal": masks.causal(), "window": masks.window(WINDOW - 1), "full": None}[work.kind]


def workload(name: str) -> None:
    work, contenders = WORKLOADS[name], []
    flash = Guest("attention.with_torch.flash", name) if channel.torch_python() and work.size <= 256 else None
    arrays = operands(work)
    visible = jax.jit(lambda index: work.sees(jnp.asarray)(index[:, None], index))(jnp.arange(work.length))
    expected = last_group(arrays, visible, work.group)
    operations = 2 * work.batch * work.heads * (work.size + arrays[2].shape[-1]) * int(jax.jit(jnp.sum)(visible))
    del visible

    def add(attend: Callable[..., jax.Array], library: str, form: str = "", steps: Sequence[str] = PASSES) -> None:
        for step, fn, wanted, factor in zip(PASSES, passes(attend), expected, (1, 3.5), strict=True):
            label = Record(f"{name}, {step}", library, form, amount=round(factor * operations))
            if step in steps:
                with channel.reporting(label.key, optional=library != JBS and work.size != 128):
                    contenders.append(contender(label, fn, arrays, wanted, part=last_head))

    ours = functools.partial(jbs.attention, mask=mask_of(work))
    add(ours, JBS)
    if name in ("causal", "window", "documents", "random blocks of 128"):
        add(functools.partial(ours, reproducible=False), JBS, ANY_ORDER, PASSES[1:])
    if work.kind in CUDNN_OPTIONS:
        add(functools.partial(cudnn, **CUDNN_OPTIONS[work.kind]), CUDNN)
    if not work.block:
        with channel.reporting(f"{name} | {TOKAMAX}"):
            from benchmarks.attention import tokamax_forms

            ids = document_ids(work.length)
            mask = tokamax_forms.mask_of(work.kind, jnp.asarray(np.searchsorted(ids, ids)))
            for form, (kernel, steps) in tokamax_forms.forms(work.size).items():
                add(functools.partial(kernel, mask=mask), TOKAMAX, form, steps)
    with channel.reporting(f"{name} | {FLASH}"):
        contenders += flash.contenders() if flash else ()
    for step in PASSES:
        timing.record_in_turns([x for x in contenders if x.label.work == f"{name}, {step}"])

    def time_alone(form: str) -> None:
        for step, fn, wanted in zip(PASSES, passes(ours), expected, strict=True):
            record(Record(f"{name}, {step}", JBS, form), fn, arrays, wanted, part=last_head)

    time_alone(ALONE)
    with portable():
        time_alone(PORTABLE)
    if work.kind == "documents":
        new_ids(arrays, work.length, expected)


def new_ids(arrays: Sequence[jax.Array], length: int, expected: Sequence[Any]) -> None:
    """Each call gets the next of eight orders of the documents. `expected` is for their usual order."""
    usual, *orders = (jnp.asarray(document_ids(length, shuffle)) for shuffle in (None, *range(8)))

    def measure(step: Any, wanted: Any) -> dict[str, Any]:
        error, stream = relative_error(last_head(step(*arrays, usual)), wanted), itertools.cycle(orders)
        seconds = timing.median_seconds(lambda: step(*arrays, next(stream)), jax.block_until_ready)
        if step._cache_size() != 1:
            raise AssertionError("new ids compiled the step again")
        return {"seconds": seconds, "error": error}

    steps = map(jax.jit, passes(lambda q, k, v, ids: jbs.attention(q, k, v, masks.segments(ids), is_causal=True)))
    for name, step, wanted in zip(PASSES, steps, expected, strict=True):
        channel.attempt(Record(f"new ids, {name}", JBS), functools.partial(measure, step, wanted))


def long_context(tokens: int) -> None:
    """The check covers the last three documents."""
    shortest = sized(LONG[0], 128)
    length = sized(tokens, shortest * (1 + LONG.index(tokens)))
    arrays, ids = [jnp.tile(x, (1, length // shortest, 1, 1)) for x in inputs(1, shortest, 128)], document_ids(length)
    part = functools.partial(last_head, start=int(np.searchsorted(ids, ids[-1] - 2)))
    tail = ids[ids >= ids[-1] - 2]
    expected = dense(part(arrays), np.triu(np.tril(tail[:, None] == tail), 1 - WINDOW))[1]
    step = passes(lambda q, k, v, ids: jbs.attention(q, k, v, masks.window(WINDOW - 1) & masks.segments(ids)))[1]
    record(Record(f"long context, {tokens}", JBS), step, (*arrays, jnp.asarray(ids)), expected, part=part)


def decoding() -> None:
    batch, keys = sized((8, 131072), (1, 256))
    q = normal(0, (batch, 1, 32, 128))
    k, v = (normal(seed, (batch, keys, 8, 128)) for seed in (1, 2))
    expected = dense(last_head([q, k, v, q]), np.ones((1, keys), bool))[0]

    def step(q: jax.Array, k: jax.Array, v: jax.Array, position: jax.Array) -> jax.Array:
        return jbs.attention(q, k, v, is_causal=True, q_offset=position)

    label = Record(DECODING, JBS, amount=2 * k.nbytes)
    record(label, step, (q, k, v, jnp.full(batch, keys - 1)), expected, part=last_head)


def short_decoding() -> None:
    """Sixteen calls in one program, so that the host's time to start it does not count. Each gives the next query."""
    keys = sized(8192, 256)
    q, k, v = (normal(seed, (1, *shape, 128)) for seed, shape in enumerate([(1, 32), (keys, 8), (keys, 8)]))
    expected = last_head(q)
    for _ in range(16):
        expected = dense([expected, *last_head([k, v, q])], np.ones((1, keys), bool))[0]

    def chain(attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda q, *rest: jax.lax.fori_loop(0, 16, lambda _, q: attend(q, *rest), q, unroll=True)

    steps = {
        JBS: chain(lambda q, k, v, length: jbs.attention(q, k, v, is_causal=True, q_offset=length - 1)),
        CUDNN: chain(lambda q, k, v, length: cudnn_attention(q, k, v, key_value_seq_lengths=length)),
    }
    args = q, k, v, jnp.full(1, keys)
    timing.record_in_turns(
        [
            contender(Record(SHORT_DECODING, library), fn, args, expected, part=last_head)
            for library, fn in steps.items()
        ]
    )


def errors() -> None:
    """Causal attention against float64."""
    length = sized(4096, 128)
    arrays = inputs(1, length, 128)
    with jax.enable_x64():
        expected = jax.tree.leaves(jax.device_get(dense(last_head(arrays), np.tri(length, dtype=bool), jnp.float64)))
    for library, attend in {JBS: functools.partial(jbs.attention, is_causal=True), CUDNN: cudnn}.items():
        results = jax.tree.leaves([last_head(jax.jit(fn)(*arrays)) for fn in passes(attend)])
        for name, result, wanted in zip(ERRORS, results, expected, strict=True):
            error = np.linalg.norm(np.asarray(result, np.float64) - wanted) / np.linalg.norm(wanted)
            channel.attempt(Record(f"error of {name}", library, error=float(error)), dict)
