"""Prints the seconds that this process takes over its first call of a program with gradients."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

import jbs
from benchmarks.attention import with_jax as attention
from benchmarks.attention.workloads import WORKLOADS
from benchmarks.harness import timing
from benchmarks.matmul.with_jax import steps
from benchmarks.startup.workloads import AFTER_FORWARD


def calls_of(program: str) -> list[tuple[Callable[..., Any], Sequence[Any]]]:
    """The forward pass, and then the gradients, each with its arguments."""
    if program.startswith("product"):
        return [(step.fn, step.args) for step in steps("sparse @ dense", int(program.split()[-1]), 0.1)]
    work = WORKLOADS["causal" if "causal" in program else "documents"]
    arrays = attention.operands(work)
    return [(fn, arrays) for fn in attention.passes(functools.partial(jbs.attention, mask=attention.mask_of(work)))]


def main(program: str, state: str) -> None:
    (forward, forward_args), (gradients, args) = jax.block_until_ready(calls_of(program))
    if state == AFTER_FORWARD:
        jax.block_until_ready(jax.jit(forward)(*forward_args))
    print(timing.batch(lambda: jax.jit(gradients)(*args), jax.block_until_ready))


if __name__ == "__main__":
    main(*sys.argv[1:])
