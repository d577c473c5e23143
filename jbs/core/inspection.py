"""`kernels_used`: which kernels a computation would launch, and why it would miss a faster one."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jbs.core import contexts, device


class KernelsUsed(list[str]):
    """The sorted names of the kernels. `refusals` says why a faster kernel was not taken, one sentence for each."""

    def __init__(self, names: Iterable[str], refusals: Iterable[str]) -> None:
        super().__init__(sorted(names))
        self.refusals = list(refusals)

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self.refusals])


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """What `kernels_used` collects. While `contexts.report` holds one, a launch only records its kernel's name."""

    kernels: set[str] = dataclasses.field(default_factory=set)
    refusals: list[str] = dataclasses.field(default_factory=list)


def refuse(work: str, reason: str) -> None:
    """Tells any `kernels_used` that is running why some work takes a slower kernel."""
    report, sentence = contexts.report.value, f"No fast path for {work}: {reason}."
    if report is not None and sentence not in report.refusals:
        report.refusals.append(sentence)


def kernels_used(fn: Callable[..., Any], *args: Any, gpu: str | None = None, **kwargs: Any) -> KernelsUsed:
    """Names the jbs kernels that `jax.jit(fn)(*args, **kwargs)` would launch. Nothing is compiled or run.

    The names are those that a profiler shows. Those of Hopper's fast path start with "hopper_", and the xla backend
    has no kernels.

    Args:
        fn: The function to inspect. It may be jitted already.
        *args: Its arguments, in which `jax.ShapeDtypeStruct`s may stand in for arrays. They are traced, so bind options
            such as `is_causal` with `functools.partial`.
        gpu: "A100", "A10", "L40S", "H100", "H200", "B200" or "RTX 5090". Answers for that GPU on any machine that has
            Triton, with the triton backend unless a `use_backend` block picks another. By default the answer is for
            this machine and its backend.
        **kwargs: More arguments of `fn`.

    Returns:
        A sorted list of names. Its attribute `refusals` is a list of sentences, each of which says why some work
        missed the fast path. Printing the result shows both.

    Example:
        >>> q = jax.ShapeDtypeStruct((4096, 16, 32), jnp.bfloat16)
        >>> jbs.kernels_used(jbs.attention, q, q, q, gpu="H100")
        ['attention_kernel']
        No fast path for attention's forward pass: head sizes must be multiples of 8 from 40 up, and one is 32.
    """
    if gpu is not None and not (isinstance(gpu, str) and gpu in device.BY_NAME):
        raise ValueError(f"gpu must be one of {', '.join(map(repr, device.BY_NAME))}, or None, got {gpu!r}")
    jitted, report = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn), Report()
    with contextlib.ExitStack() as stack:
        if gpu is not None:
            stack.enter_context(device.assume(device.BY_NAME[gpu]))
            stack.enter_context(contexts.backend(contexts.backend.value or "triton"))
        traced = jitted.trace(*args, **kwargs)  # Anything that `fn` computes at compile time must really run.
        stack.enter_context(contexts.report(report))  # A new report is a new cache key, so no launch is skipped.
        traced.lower(lowering_platforms=None if gpu is None else ("cuda",))
    return KernelsUsed(report.kernels, report.refusals)
