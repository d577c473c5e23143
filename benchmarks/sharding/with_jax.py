"""Times each rank's kernels on one GPU, and compiles the whole programs for a mocked mesh."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jbs
from benchmarks.attention.workloads import PASSES
from benchmarks.harness import channel, mocked_mesh, timing
from benchmarks.harness.jobs import sized
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import compiled_contender, memory_of, normal, on_gpu, relative_error
from benchmarks.moe import workloads as moe
from benchmarks.output_layer import workloads as output_layer
from benchmarks.sharding import one_rank
from benchmarks.sharding.workloads import (
    DEVICES,
    EXPERTS,
    HEAD_SIZE,
    HEADS,
    LONG_SHARE,
    LOSS,
    OPTAX,
    SHARE,
    TIMED_TOKENS,
    VOCABULARY_WORKS,
    WHOLE,
    compiled,
    devices_form,
    rank_form,
    timed,
)
from jbs.core import device

P, _ROUNDS = jax.P, sized(3, 1)  # The whole of a long sequence takes most of a second.


def step(fn: Callable[..., Any], has_backward: bool, floats: Sequence[Any], integers: Any, cotangent: Any) -> Any:
    """The result, and then any gradients."""
    if not has_backward:
        return [fn(*floats, integers)]
    result, pullback = jax.vjp(lambda *floats: fn(*floats, integers), *floats)
    return [result, *pullback(cotangent)]


def program_of(fn: Callable[..., Any], has_backward: bool, *args: Any) -> jax.stages.Compiled:
    return jax.jit(functools.partial(step, fn, has_backward)).lower(*args).compile()


def causal(q: jax.Array, k: jax.Array, v: jax.Array, _: Any) -> jax.Array:
    return jbs.attention(q, k, v, is_causal=True)


def causal_ring(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
    return jbs.ring_attention(q, k, v, axis_name="x", positions=positions, is_causal=True)


def ring(name: str) -> None:
    """Every rank has the same keys and values, so a rank's output and dQ are rows of those for the whole."""
    (heads, key_heads), order, share = HEADS[name], jbs.zigzag(TIMED_TOKENS, DEVICES), TIMED_TOKENS // DEVICES
    q, k, v, cotangent = (normal(n, (share, x, HEAD_SIZE)) for n, x in enumerate((heads, key_heads, key_heads, heads)))
    *tokens, of_whole = (x[np.argsort(order) % share] for x in (q, k, v, cotangent))
    args = tokens, None, of_whole
    for has_backward, work in enumerate(timed(name, each) for each in PASSES):
        whole = program_of(causal, has_backward, *args)
        with one_rank.in_a_ring(order):
            own = program_of(causal_ring, has_backward, (q, k, v), order[:share], cotangent)
        expected, contenders = whole(*args)[:2], [compiled_contender(Record(work, JBS, WHOLE), whole, args)]
        for rank, positions in enumerate(np.split(order, DEVICES)):
            given = (q, k, v), jnp.asarray(positions), cotangent
            error = relative_error(own(*given)[:2], [x[positions] for x in expected])
            contenders.append(compiled_contender(Record(work, JBS, rank_form(rank), error=error), own, given))
        del expected
        timing.record_in_turns(contenders, _ROUNDS)


def layer(x: jax.Array, weights: jax.Array, *others: jax.Array, axis_name: str | None = None) -> jax.Array:
    *matrices, experts = others
    return jbs.moe(x, experts, weights, *matrices, axis_name=axis_name)


def layer_shapes(tokens: int, experts: int) -> list[tuple[int, ...]]:
    matrices = [(experts, moe.WIDTH, moe.HIDDEN)] * 2 + [(experts, moe.HIDDEN, moe.WIDTH)]
    return [(tokens, moe.WIDTH), (tokens, moe.TOP_K), *matrices]


def experts() -> None:
    """A share has the rank's arithmetic with no exchange: the same tokens, with all their experts among its own."""
    own = moe.EXPERTS // DEVICES
    floats = [normal(n, shape) * shape[1] ** -0.5 for n, shape in enumerate(layer_shapes(moe.TOKENS, own))]
    chosen = jax.lax.top_k(normal(5, (moe.TOKENS, moe.EXPERTS), jnp.float32), moe.TOP_K)[1]
    cotangent = normal(6, floats[0].shape)
    given, alone = (floats, chosen, cotangent), (floats, chosen % own, cotangent)
    for has_backward, work in enumerate(timed(EXPERTS, each) for each in PASSES):
        share = program_of(layer, has_backward, *alone)
        with one_rank.among_experts(own):
            rank = program_of(functools.partial(layer, axis_name="x"), has_backward, *given)
        label = Record(work, JBS, rank_form(0), error=relative_error(rank(*given), share(*alone)))
        pair = compiled_contender(Record(work, JBS, SHARE), share, alone), compiled_contender(label, rank, given)
        timing.record_in_turns(pair)


def loss() -> None:
    """The rank is on a mesh of one GPU, so its collectives do nothing."""
    tokens, width, classes = output_layer.TOKENS, output_layer.WIDTH, output_layer.VOCABULARY
    hidden, weight = normal(0, (tokens, width)), normal(1, (width, classes)) * width**-0.5
    labels, mesh = jnp.asarray(output_layer.labels()), jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))
    own = functools.partial(jbs.linear_cross_entropy, axis_name="x")
    own = jax.shard_map(own, mesh=mesh, in_specs=(P(), P(None, "x"), P()), out_specs=P())
    args = (hidden, weight), labels, jnp.float32(1)
    given = (hidden, weight[:, : classes // DEVICES]), labels % (classes // DEVICES), args[2]
    for has_backward, work in enumerate(timed(LOSS, each) for each in PASSES):
        whole, rank = program_of(jbs.linear_cross_entropy, has_backward, *args), program_of(own, has_backward, *given)
        expected = program_of(jbs.linear_cross_entropy, has_backward, *given)(*given)
        label = Record(work, JBS, rank_form(0), error=relative_error(rank(*given), expected))
        pair = compiled_contender(Record(work, JBS, WHOLE), whole, args), compiled_contender(label, rank, given)
        timing.record_in_turns(pair)


def mesh_of(devices: int) -> jax.sharding.Mesh:
    """A tiny run on a CPU has its one device."""
    return mocked_mesh.mesh_of(devices) if on_gpu() else jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))


def largest_collective(program: jax.stages.Compiled) -> int:
    """In bytes."""
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    types = " ".join(re.findall(rf" = (.+?) (?:{names})(?:-start)?\(", program.as_text()))
    arrays = re.findall(r"[a-z](\d+)\[([\d,]+)\]", types)
    return max((int(bits) // 8 * math.prod(map(int, shape.split(","))) for bits, shape in arrays), default=0)


def record_memory(label: Record, fn: Callable[..., Any], *args: Any) -> None:
    """Its `amount` is the size of the largest array that the devices exchange."""

    def measure() -> dict[str, int]:
        with device.assume(device.HOPPER):
            program = program_of(fn, True, *args)
        return memory_of(program) | {"amount": largest_collective(program)}

    channel.attempt(label, measure)


def array(mesh: jax.sharding.Mesh, shape: Sequence[int], *spec: Any, dtype: Any = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))


def ring_memory(name: str, devices: int) -> None:
    (heads, key_heads), mesh, tokens = HEADS[name], mesh_of(devices), LONG_SHARE * devices
    q, k = (array(mesh, (tokens, x, HEAD_SIZE), "x") for x in (heads, key_heads))
    fn = causal if devices == 1 else jax.shard_map(causal_ring, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    positions = array(mesh, (tokens,), "x", dtype=jnp.int32)
    record_memory(Record(compiled(name), JBS, devices_form(devices)), fn, (q, k, k), positions, q)


def experts_memory(devices: int) -> None:
    mesh = mesh_of(devices)
    floats = [array(mesh, shape, "x") for shape in layer_shapes(DEVICES * moe.TOKENS, moe.EXPERTS)]
    own = functools.partial(layer, axis_name="x")
    fn = layer if devices == 1 else jax.shard_map(own, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    chosen = array(mesh, floats[1].shape, "x", dtype=jnp.int32)
    record_memory(Record(compiled(EXPERTS), JBS, devices_form(devices)), fn, floats, chosen, floats[0])


def vocabulary_memory() -> None:
    """Under plain `jit`, on an Auto mesh."""
    mesh, tokens, classes = mesh_of(DEVICES), output_layer.TOKENS, output_layer.VOCABULARY
    logits, labels = array(mesh, (tokens, classes), None, "x"), array(mesh, (tokens,), dtype=jnp.int32)
    of_layer = array(mesh, (tokens, output_layer.WIDTH)), array(mesh, (output_layer.WIDTH, classes), None, "x")
    per_token, scalar = (array(mesh, shape, dtype=jnp.float32) for shape in ((tokens,), ()))

    def with_optax(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return -optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)

    selective, cross_entropy, log_probs = map(compiled, VOCABULARY_WORKS)
    ours = functools.partial(jbs.selective_log_softmax, dtype=jnp.float32)
    record_memory(Record(selective, JBS), ours, [logits], labels, per_token)
    record_memory(Record(selective, OPTAX), with_optax, [logits], labels, per_token)
    record_memory(Record(cross_entropy, JBS), jbs.linear_cross_entropy, of_layer, labels, scalar)
    record_memory(Record(log_probs, JBS), jbs.linear_log_probs, of_layer, labels, per_token)
