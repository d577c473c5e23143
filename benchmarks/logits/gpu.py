"""Times jbs's functions of logits, and plain JAX's, on a GPU. Results are float32, and the temperature is traced."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.jax_side import device_copy, on_a_gpu, record
from benchmarks.logits import plain
from benchmarks.logits.workloads import (
    CHECKED,
    FUNCTIONS,
    OTHERS,
    PASSES,
    ROWS,
    SPREAD,
    TEMPERATURE,
    VOCABULARIES,
    name,
)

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


def inputs(rows: int, vocabulary: int, count: int = 1, dtype: str = "bfloat16") -> list[jax.Array]:
    rng = np.random.default_rng(0)
    logits = jax.jit(lambda key: (SPREAD * jax.random.normal(key, (rows, vocabulary))).astype(dtype))(jax.random.key(0))
    index = rng.integers(vocabulary, size=(rows, count), dtype=np.int32)
    cotangents = (rng.standard_normal(shape, np.float32) for shape in (index.shape, rows))
    return [logits, *map(jnp.asarray, (index, np.float32(TEMPERATURE), *cotangents))]


def last_rows(arrays: Any) -> Any:
    return jax.tree.map(lambda x: x[-CHECKED:] if x.ndim else x, arrays)


def workload(functions: Sequence[str], *shape: Any) -> None:
    args = inputs(*shape)
    for function in functions:
        with jax.enable_x64():
            exact = [x.astype(jnp.float64) if x.dtype != jnp.int32 else x for x in last_rows(args)]
            expected = [jax.jit(fn)(*exact) for fn in passes(plain.log_softmax, FUNCTIONS[function])]
            expected = jax.tree.map(lambda x: x.astype(jnp.float32), expected)
        for library, form in {"jbs": OURS[function], **plain.FORMS}.items():
            for step, fn, wanted in zip(PASSES, passes(form, FUNCTIONS[function]), expected, strict=True):
                amount = PASSES[step] * args[0].nbytes
                record(library, name(function, step, *shape), fn, args, wanted, part=last_rows, amount=amount)


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")  # Many gradients are in flight.
    with on_a_gpu():
        device_copy()
        for vocabulary in VOCABULARIES:
            workload(list(FUNCTIONS), ROWS, vocabulary)
        for shape in OTHERS:
            workload(["both"], *shape)


if __name__ == "__main__":
    main()
