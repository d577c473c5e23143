"""Times first calls, each in a process of its own, and the compilation of a step on the xla backend."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import channel
from benchmarks.harness.results import JBS, Record
from benchmarks.startup.workloads import AFTER_FORWARD, COLD, HEIGHTS, STATES, TABLES, WARM
from jbs import embedding

BATCH, BAG, ROWS, WIDTH = 512, 8, 10_000, 64


def first_calls(program: str) -> None:
    with tempfile.TemporaryDirectory() as kernels, tempfile.TemporaryDirectory() as programs:

        def measure(state: str) -> dict[str, Any]:
            # The first process fills both caches. JAX's would otherwise skip a program that compiles in under a second.
            variables = {
                "JBS_CACHE_DIR": "" if state == AFTER_FORWARD else kernels,
                "JAX_ENABLE_COMPILATION_CACHE": str(state not in (AFTER_FORWARD, WARM)),
                "JAX_COMPILATION_CACHE_DIR": programs,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
                "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            }
            command = [sys.executable, "-m", "benchmarks.startup.first_call", program, state]
            with channel.alone():
                return {"seconds": float(subprocess.check_output(command, env=os.environ | variables))}

        if not channel.is_wanted(Record(f"{program}, {COLD}", JBS)):  # A resumed run must fill the caches again.
            measure(COLD)
        for state in STATES:
            channel.attempt(Record(f"{program}, {state}", JBS), functools.partial(measure, state))


def adagrad() -> None:
    optimizer = embedding.rowwise_adagrad(0.1)

    def compile_step(count: int, growth: int) -> dict[str, Any]:
        def arguments() -> Any:
            tables = embedding.Tables.from_arrays([jnp.zeros((ROWS + n * growth, WIDTH)) for n in range(count)])
            request = embedding.Request(jnp.zeros(count * BATCH * BAG, int), BAG * jnp.arange(count * BATCH + 1))
            return tables, optimizer.init(tables), request, jnp.zeros((BATCH, count * WIDTH))

        args = jax.eval_shape(arguments)
        jax.clear_caches()
        with channel.alone():
            start = time.perf_counter()
            jax.jit(optimizer.update, donate_argnums=(0, 1)).lower(*args).compile()
            return {"seconds": time.perf_counter() - start}

    compile_step(1, 0)  # XLA's first compilation also sets the compiler up.
    for heights, growth in HEIGHTS.items():
        for tables, count in TABLES.items():
            channel.attempt(Record(f"{tables}, {heights}", JBS), functools.partial(compile_step, count, growth))
