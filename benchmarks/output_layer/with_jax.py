"""Times the fused output layer in turns with its unfused form, QuACK and Liger."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jbs
from benchmarks.harness import channel, timing
from benchmarks.harness.guest import Guest
from benchmarks.harness.jobs import sized
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import (
    compile_ahead,
    compiled_contender,
    memory_of,
    normal,
    reference_jit,
    relative_error,
)
from benchmarks.output_layer import workloads
from benchmarks.output_layer.workloads import (
    CHECKED,
    CHUNK,
    GUESTS,
    HALF,
    LOG_PROBS,
    LONG_LOG_PROBS,
    LONG_TOKENS,
    LOSSES,
    OPTIONAL_GUESTS,
    TIED,
    TOKENS,
    UNFUSED,
    VOCABULARY,
    WIDTH,
)

_ROUNDS = sized(9, 1)  # A round takes over a second.

type Arrays = Sequence[jax.Array]


class Operands(NamedTuple):
    hidden: jax.Array
    weight: jax.Array
    labels: jax.Array
    cotangents: Arrays  # of each token's log-probability and entropy


def loss(form: str, hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    if form == UNFUSED:
        return -jbs.selective_log_softmax(hidden @ weight, labels, dtype=jnp.float32).mean()
    return jbs.linear_cross_entropy(hidden, weight, labels, transpose_weight=form == TIED)


def log_probs(form: str, hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> Arrays:
    if form == UNFUSED:
        return jbs.log_probs_and_entropy(hidden @ weight, labels, dtype=jnp.float32)
    return jbs.linear_log_probs(hidden, weight, labels, return_entropy=True)


def step(work: str, form: str, operands: Operands) -> tuple[Any, Arrays]:
    """The results, and the gradients of `hidden` and `weight` if the work has a backward pass."""
    hidden, weight, labels, cotangents = operands
    if work == LOG_PROBS:
        results, pullback = jax.vjp(functools.partial(log_probs, form, labels=labels), hidden, weight)
        return results, pullback(cotangents)
    if work == LOSSES[0]:
        return loss(form, hidden, weight, labels), ()
    return jax.value_and_grad(functools.partial(loss, form), (0, 1))(hidden, weight, labels)


@reference_jit
def _reference(operands: Operands, classes: jax.Array) -> tuple[Arrays, Arrays]:
    """Every token's log-probability and entropy, and the checked gradients, from float32 logits."""
    hidden, weight, labels, cotangents = operands
    hidden, weight = hidden.astype(jnp.float32), weight.astype(jnp.float32)

    def of_logits(labels: jax.Array, logits: jax.Array) -> Arrays:
        every = jax.nn.log_softmax(logits)
        chosen = jnp.take_along_axis(every, jnp.maximum(labels, 0)[:, None], 1)[:, 0]
        return tuple(jnp.where(labels >= 0, x, 0) for x in (chosen, -(jnp.exp(every) * every).sum(1)))

    def of_chunk(chunk: Any) -> Any:
        hidden, labels, cotangents = chunk
        results, pullback = jax.vjp(functools.partial(of_logits, labels), hidden @ weight)
        (gradient,) = pullback(cotangents)
        return results, gradient[-1], gradient[:, classes]

    chunks = jax.tree.map(lambda x: x.reshape(CHECKED, CHUNK, *x.shape[1:]), (hidden, labels, cotangents))
    results, rows, columns = jax.lax.map(of_chunk, chunks)
    gradients = rows @ weight.T, columns.reshape(TOKENS, -1).T @ hidden
    return [x.ravel() for x in results], workloads.checked_gradients(*gradients)


def expected_of(operands: Operands) -> dict[str, Any]:
    """For each work."""
    classes, count = workloads.checked_classes(), (operands.labels >= 0).sum(dtype=jnp.float32)
    of_mean = jnp.full(TOKENS, -1 / count), jnp.zeros(TOKENS)
    (chosen, _), gradients = _reference(operands._replace(cotangents=of_mean), classes)
    mean = -chosen.sum() / count
    return {LOSSES[0]: mean, LOSSES[1]: (mean, gradients), LOG_PROBS: _reference(operands, classes)}


@functools.partial(jax.jit, static_argnums=2)
def checked_part(results: Any, gradients: Arrays, is_tied: bool) -> Any:
    if not gradients:
        return results
    of_hidden, of_weight = gradients
    of_classes = (of_weight if is_tied else of_weight.T)[workloads.checked_classes()]
    return results, workloads.checked_gradients(of_hidden[CHUNK - 1 :: CHUNK], of_classes)


def operands_by_form() -> dict[str, Operands]:
    weight = normal(1, (WIDTH, VOCABULARY)) * WIDTH**-0.5
    cotangents = normal(2, (TOKENS,), jnp.float32), normal(3, (TOKENS,), jnp.float32)
    default = Operands(normal(0, (TOKENS, WIDTH)), weight, jnp.asarray(workloads.labels()), cotangents)
    half = default._replace(labels=jnp.asarray(workloads.labels(ignores_half=True)))
    return {"": default, TIED: default._replace(weight=weight.T), HALF: half, UNFUSED: default}


def memory_with_long_tokens(operands: Operands) -> dict[str, int]:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((LONG_TOKENS, *x.shape[1:]), x.dtype), operands)
    program = compile_ahead(functools.partial(step, LOG_PROBS, ""), shapes._replace(weight=operands.weight))
    return memory_of(program.result())


def programs_of(operands: dict[str, Operands]) -> dict[Record, Future[jax.stages.Compiled]]:
    """The program with half of the labels ignored is the default one."""
    programs = {}
    for work in (*LOSSES, LOG_PROBS):
        for form in ("", UNFUSED) if work == LOG_PROBS else ("", TIED, UNFUSED):
            label = Record(work, JBS, form, amount=workloads.operations(work))
            with channel.reporting(label.key):
                programs[label] = compile_ahead(functools.partial(step, work, form), operands[form])
                if not form:
                    programs[label._replace(form=HALF, amount=label.amount // 2)] = programs[label]
    return programs


def output_layer() -> None:
    guests = {name: Guest("output_layer.with_torch.peer", name) for name in GUESTS if channel.torch_python()}
    operands = jax.block_until_ready(operands_by_form())
    programs = programs_of(operands)
    channel.attempt(Record(LONG_LOG_PROBS, JBS), lambda: memory_with_long_tokens(operands[""]))
    with_all, with_half = expected_of(operands[""]), expected_of(operands[HALF])
    contenders = []
    for label, future in programs.items():
        with channel.reporting(label.key):
            program, args = future.result(), operands[label.form]
            found = checked_part(*program(args), label.form == TIED)
            error = relative_error(found, (with_half if label.form == HALF else with_all)[label.work])
            contenders.append(compiled_contender(label._replace(error=error), program, [args]))
    for name, guest in guests.items():
        with channel.reporting(f"cross-entropy | {name}", optional=name in OPTIONAL_GUESTS):
            contenders += guest.contenders()
    for work in (*LOSSES, LOG_PROBS):
        timing.record_in_turns([x for x in contenders if x.label.work == work], _ROUNDS)
