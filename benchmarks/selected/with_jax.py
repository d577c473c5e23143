"""Times selected attention in turns with fla or dense attention, and `top_keys`, in bfloat16."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jbs
from benchmarks.attention.with_jax import passes
from benchmarks.attention.workloads import PASSES
from benchmarks.harness import channel, timing
from benchmarks.harness.guest import Guest
from benchmarks.harness.jobs import sized
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import checked, contender, normal, record
from benchmarks.selected import inputs, reference
from benchmarks.selected.workloads import (
    DEEPSEEK,
    DENSE,
    FLA,
    LAYER,
    LONG,
    MOBA,
    NSA,
    SCORERS,
    TAIL,
    WORKLOADS,
    Workload,
)

_ROUNDS = sized(7, 1)  # A dense call takes 0.4 s.


def to_numpy(x: Any) -> np.ndarray:
    return np.asarray(x, np.float32)


def part_of(work: Workload) -> Callable[[Any], list[np.ndarray]]:
    return lambda results: reference.checked_part(work, jax.tree.leaves(results), to_numpy)


def selected(work: Workload) -> list[Callable[..., Any]]:
    """Each of `PASSES` as a function of q, k, v, a cotangent, the indices and, in decoding, the positions."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array | None, indices: jax.Array, position: Any = 0) -> jax.Array:
        options = {"block": work.block, "value_size": work.value_size}
        return jbs.selected_attention(q, k, v, indices, is_causal=True, q_offset=position, **options)

    return passes(attend)


def contenders_of(name: str, arrays: Sequence[Any], indices: jax.Array) -> list[timing.Contender]:
    work, contenders = WORKLOADS[name], []
    expected = reference.attention(work, arrays, indices, to_numpy)
    operations = 2 * inputs.visible_keys(work, indices) * work.group * (work.size + (work.value_size or work.size))
    for step, fn, wanted, factor in zip(PASSES, selected(work), expected, (1, 3.5), strict=True):
        label = Record(f"{name}, {step}", JBS, amount=round(factor * operations))
        with channel.reporting(label.key):
            contenders.append(contender(label, fn, (*arrays, indices), wanted, part=part_of(work)))
    return contenders


def dense(name: str, work: Workload, arrays: Sequence[jax.Array]) -> timing.Contender:
    """Forward + backward of causal attention."""
    step = passes(functools.partial(jbs.attention, is_causal=True))[1]
    expected = reference.attention(work, arrays, None, to_numpy)[1]
    return contender(Record(f"{name}, {PASSES[1]}", JBS, DENSE), step, arrays, expected, part=part_of(work))


def record_by_work(contenders: Sequence[timing.Contender]) -> None:
    for work in dict.fromkeys(x.label.work for x in contenders):
        timing.record_in_turns([x for x in contenders if x.label.work == work], _ROUNDS)


def nsa() -> None:
    work, path = WORKLOADS[NSA], channel.scratch() / "nsa_indices.npy"
    fla = Guest("selected.with_torch.fla", str(path)) if channel.torch_python() else None
    indices = inputs.indices(work)
    np.save(path, indices)
    contenders = contenders_of(NSA, inputs.operands(work), indices)
    with channel.reporting(f"{NSA} | {FLA}"):
        contenders += fla.contenders() if fla else ()
    path.unlink()
    record_by_work(contenders)


def moba() -> None:
    work = WORKLOADS[MOBA]
    arrays = inputs.operands(work)
    record_by_work([*contenders_of(MOBA, arrays, inputs.indices(work)), dense(MOBA, work, arrays)])


def deepseek() -> None:
    work = WORKLOADS[DEEPSEEK]
    record_by_work(contenders_of(DEEPSEEK, inputs.operands(work), inputs.indices(work)))


def layer() -> None:
    """`attend` reads none of the projections, so the layer has only one feature."""
    work = WORKLOADS[NSA]
    sizes = work.heads, work.key_heads, work.size
    module = jbs.nn.NativeSparseAttention(1, *sizes, num_blocks=work.count, rngs=nnx.Rngs(0))
    graph, parameters = nnx.split(module)
    q, k, v, g = arrays = inputs.operands(work)
    keys, values = ([x, inputs.normal(seed, x.shape), inputs.normal(seed + 1, x.shape)] for seed, x in ((4, k), (6, v)))
    args = q, keys, values, g, jax.nn.sigmoid(inputs.normal(8, (*q.shape[:-1], 3)))
    rows, expected = reference.layer(SCORERS[NSA], module.window, args, to_numpy)

    def attend(q: jax.Array, keys: Any, values: Any, gates: jax.Array, parameters: nnx.State) -> jax.Array:
        return nnx.merge(graph, parameters).attend(q, keys, values, gates)

    def part(gradients: Any) -> list[np.ndarray]:
        return [reference.of_queries(work, gradients[n], to_numpy)[rows] for n in (0, 3)]

    label, step = Record(f"{LAYER}, {PASSES[1]}", JBS), passes(attend, learns=True)[1]
    record_by_work([contender(label, step, (*args, parameters), expected, part=part), dense(LAYER, work, arrays)])


def long_sequence(tokens: int) -> None:
    """Only one call is in flight at a time, because the longer sequence leaves no room for two."""
    work = dataclasses.replace(WORKLOADS[NSA], length=sized(tokens, 256 * (1 + LONG.index(tokens))))
    label = Record(f"long sequence, {tokens}", JBS)

    def measure() -> dict[str, Any]:
        arrays, indices = inputs.operands(work), inputs.indices(work)
        expected = reference.attention(work, arrays, indices, to_numpy)[1]
        measured, call = checked(label, selected(work)[1], (*arrays, indices), expected, part=part_of(work))
        return measured._asdict() | {"seconds": timing.frugal_seconds(call, jax.block_until_ready)}

    channel.attempt(label, measure)


def top_keys(name: str) -> None:
    scorer = SCORERS[name]
    work = scorer.work
    q, k = inputs.normal(0, work.shapes[0]), inputs.normal(1, (1, scorer.rows, work.key_heads, work.size))
    per_query = normal(2, q.shape[:-1], jnp.float32)
    scores = reference.block_scores(scorer, q, k, per_query, to_numpy)
    options = {key: getattr(scorer, key) for key in ("stride", "span", "relu", "first", "local")}

    def choose(q: jax.Array, k: jax.Array, per_query: jax.Array) -> jax.Array:
        given = {scorer.per_query: per_query} if scorer.per_query else {}
        return jbs.top_keys(q, k, work.count, block=work.block, is_causal=True, **options, **given)

    def part(indices: jax.Array) -> np.ndarray:
        return np.sort(np.take_along_axis(scores, np.asarray(indices[-1, -TAIL:, -1]), -1))

    record(Record(f"top keys, {name}", JBS), choose, (q, k, per_query), np.sort(scores)[:, -work.count :], part=part)


def decoding(name: str) -> None:
    work = dataclasses.replace(WORKLOADS[name], is_decoding=True)
    arrays, indices = inputs.operands(work), inputs.indices(work)
    expected = reference.attention(work, arrays, indices, to_numpy)[0]
    entries = inputs.visible_keys(work, indices) * work.size * (1 if work.value_size else 2)
    label = Record(f"decoding, {name}", JBS, amount=entries * arrays[1].dtype.itemsize)
    args = *arrays, indices, jnp.full(work.batch, work.length - 1)
    record(label, selected(work)[0], args, expected, part=part_of(work))
