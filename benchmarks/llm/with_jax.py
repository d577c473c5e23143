"""Times whole programs. Those that are compared compile in one process, so XLA gives them the same dense kernels.

Each job has the GPU to itself, so nothing disturbs XLA's autotuning.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import channel, timing
from benchmarks.harness.jobs import sized
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import UNTUNED, memory_of, on_gpu, relative_error
from benchmarks.llm import decoding as decoders
from benchmarks.llm import models, workloads
from benchmarks.llm.training import MODELS, Program, initial_state, lowered_step
from benchmarks.llm.workloads import DECODING, DENSE_MASK, LLAMA, LONGEST, PADDED_CACHE, SCANNED, TOKENS, TOLERANCES
from examples.llama import paged
from examples.llama.model import unstacked

GRAIN = sized(4096, 256)  # The longest batch is a multiple of this.


class Carried:
    """A state that each call takes over and returns anew."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def call(self, step: Callable[[Any], tuple[Any, Any]]) -> Any:
        self.state, result = step(self.state)
        return result

    def timer(self, step: Callable[[Any], tuple[Any, Any]]) -> Callable[..., float]:
        return functools.partial(timing.batch, lambda: self.call(step), jax.block_until_ready)


def _compile_all(lower: Callable[[Any], jax.stages.Lowered], keys: Any) -> dict[Any, jax.stages.Compiled]:
    with ThreadPoolExecutor(len(keys)) as pool:
        futures = {key: pool.submit(lower(key).compile) for key in keys}
    return {key: future.result() for key, future in futures.items()}


def training(name: str) -> None:
    host_batch = models.documents(MODELS[name][0], TOKENS)
    programs = [Program(name, layers, x) for layers, libraries in workloads.TRAINERS[name].items() for x in libraries]
    compiled = _compile_all(lambda program: lowered_step(program, host_batch), programs)
    for layers in workloads.LAYERS:
        _race({x: step for x, step in compiled.items() if x.layers == layers}, jax.device_put(host_batch))


def _race(steps: dict[Program, jax.stages.Compiled], batch: Any) -> None:
    """The first step of each peer must agree with that of jbs, which comes first."""
    results = {x: jax.block_until_ready(step(initial_state(*x[:2]), batch)[1]) for x, step in steps.items()}
    ours, peer, *_ = steps
    carried, contenders = Carried(initial_state(*ours[:2])), []
    for program, step in steps.items():
        error = relative_error(results[program], results[peer if program == ours else ours])
        label = workloads.label_of(*program[:3])._replace(error=error, **memory_of(step))
        contenders.append(timing.Contender(label, carried.timer(lambda state, step=step: step(state, batch))))
    timing.record_long_calls(contenders, TOLERANCES[ours.model])


def _longest_step(library: str, limit: int) -> tuple[int, jax.stages.Compiled]:
    """Compiles for more and more tokens, or fewer, until the memory of a step is as near to `limit` as can be."""
    compiled: dict[int, jax.stages.Compiled] = {}

    def peak(size: int) -> int:
        return memory_of(compiled[size])["peak"]

    program, size = Program(LLAMA, SCANNED, library, saves_attention=False), 2 * TOKENS
    state = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(initial_state.eval_shape(LLAMA, SCANNED)))
    while size not in compiled:
        compiled[size] = lowered_step(program, models.documents(models.LLAMA_1B, size)).compile(UNTUNED)
        fits = max((x for x in compiled if peak(x) <= limit), default=0)
        too_long = min((x for x in compiled if peak(x) > limit), default=None)
        # The line through the two peaks that are nearest to the limit, where no tokens take the state alone.
        peaks = [(0, state), *((x, peak(x)) for x in compiled)]
        (a, at_a), (b, at_b) = sorted(peaks, key=lambda x: abs(x[1] - limit))[:2]
        guess = int(a + (b - a) * (limit - at_a) / (at_b - at_a)) // GRAIN * GRAIN
        size = int(np.clip(guess, fits, too_long - GRAIN if too_long else None))
    return fits, compiled[fits]


def longest() -> None:
    """Finds each one's longest batch from XLA's counts of memory, and then proves it by running a step."""
    limit = jax.devices()[0].memory_stats()["bytes_limit"] - 2**28 if on_gpu() else 2**24
    with ThreadPoolExecutor(2) as pool:
        found = {library: pool.submit(_longest_step, library, limit) for library in (JBS, DENSE_MASK)}

    def measure(library: str) -> dict[str, Any]:
        size, program = found[library].result()
        loss, *gradients = program(initial_state(LLAMA, SCANNED), models.documents(models.LLAMA_1B, size))[1]
        # Random logits of variance 1 give this loss.
        assert abs(loss - np.log(models.LLAMA_1B.vocabulary) - 0.5) < 0.2 and np.isfinite(gradients).all(), loss
        return {"amount": size} | memory_of(program)

    for library in found:
        channel.attempt(Record(LONGEST, library), functools.partial(measure, library))


def decoding() -> None:
    """Every call decodes the same position again. A record's amount is the size of its cache."""
    weights = jax.jit(lambda: unstacked(models.random_weights(models.LLAMA_1B, jnp.bfloat16)))()
    batch, pools = decoders.batch(), decoders.random_pools()
    padded = Carried(jax.tree.map(decoders.padded, pools))
    forms = {Record(DECODING, JBS): (paged.append_and_attend, Carried(pools))}
    forms |= {Record(DECODING, PADDED_CACHE, form): (attend, padded) for form, attend in decoders.PADDED.items()}

    def lower(label: Record) -> jax.stages.Lowered:
        attend, cache = forms[label]
        step = jax.jit(lambda *args: paged.forward(models.LLAMA_1B, *args, attend)[::-1], donate_argnums=1)
        return step.lower(weights, cache.state, batch)

    compiled = _compile_all(lower, forms)
    steps = {label: lambda cache, label=label: compiled[label](weights, cache, batch) for label in forms}
    logits, contenders = {label: cache.call(steps[label]) for label, (_, cache) in forms.items()}, []
    for label, (_, cache) in forms.items():
        other = next(x for x in forms if x.library != label.library)
        size, error = sum(x.nbytes for x in jax.tree.leaves(cache.state)), relative_error(logits[label], logits[other])
        measured = label._replace(error=error, amount=size, **memory_of(compiled[label]))
        contenders.append(timing.Contender(measured, cache.timer(steps[label])))
    timing.record_in_turns(contenders, tolerance=TOLERANCES[DECODING])
