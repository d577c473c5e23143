"""Times jbs's functions of logits, and plain JAX's. Results are float32, and the temperature is traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import record
from benchmarks.logits import plain_jax
from benchmarks.logits.workloads import CHECKED, FUNCTIONS, PASSES, SPREAD, TEMPERATURE, Shape

OURS = {
    "entropy": lambda x, index, t: (None, jbs.entropy_from_logits(x, temperature=t, dtype=jnp.float32)),
    "log-probabilities": lambda x, index, t: (jbs.selective_log_softmax(x, index, temperature=t, dtype=jnp.float32),),
    "both": lambda x, index, t: jbs.log_probs_and_entropy(x, index, temperature=t, dtype=jnp.float32),
}


def passes(form: Callable[..., Any], wanted: Sequence[int]) -> list[Callable[..., Any]]:
    """Each of `PASSES` as a function of the logits, indices, temperature, and both cotangents."""

    def forward(logits: jax.Array, index: jax.Array, temperature: jax.Array, *_: jax.Array) -> list[jax.Array]:
        results = form(logits, index, temperature)
        return [results[which] for which in wanted]

    def both(logits: jax.Array, index: jax.Array, temperature: jax.Array, *cotangents: jax.Array) -> Any:
        results, pullback = jax.vjp(lambda logits: forward(logits, index, temperature), logits)
        return results, pullback([cotangents[which] for which in wanted])

    return [forward, both]


@functools.cache
def inputs(shape: Shape) -> list[jax.Array]:
    rng, (rows, vocabulary) = np.random.default_rng(0), shape.dimensions
    draw = jax.jit(lambda key: (SPREAD * jax.random.normal(key, (rows, vocabulary))).astype(shape.dtype))
    index = rng.integers(vocabulary, size=(rows, shape.indices), dtype=np.int32)
    cotangents = (rng.standard_normal(size, np.float32) for size in (index.shape, rows))
    return [draw(jax.random.key(0)), *map(jnp.asarray, (index, np.float32(TEMPERATURE), *cotangents))]


def last_rows(arrays: Any) -> Any:
    return jax.tree.map(lambda x: x[-CHECKED:] if x.ndim else x, arrays)


def reference(function: str, args: Sequence[jax.Array]) -> list[Any]:
    """The last rows of each pass's results, computed in float64."""
    with jax.enable_x64():
        exact = [x.astype(jnp.float64) if x.dtype != jnp.int32 else x for x in last_rows(args)]
        results = [jax.jit(fn)(*exact) for fn in passes(plain_jax.log_softmax, FUNCTIONS[function])]
        return jax.tree.map(lambda x: x.astype(jnp.float32), results)


def workload(function: str, *fields: Any) -> None:
    shape = Shape(*fields)
    args = inputs(shape)
    expected = reference(function, args)
    forms = {(JBS, ""): OURS[function]} | {("JAX", name): form for name, form in plain_jax.FORMS.items()}
    for (library, name), form in forms.items():
        for step, fn, wanted in zip(PASSES, passes(form, FUNCTIONS[function]), expected, strict=True):
            label = Record(shape.work(function, step), library, name, amount=PASSES[step] * args[0].nbytes)
            record(label, fn, args, wanted, part=last_rows, autotuned=library != JBS)
