"""Checked timings of JAX functions, and the operands that several families use."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.harness import channel, timing
from benchmarks.harness.jobs import TINY, Job
from benchmarks.harness.results import Record

# XLA then times nothing as it compiles, and leaves the products to cuBLAS.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_compiler = ThreadPoolExecutor(1)  # Programs that autotuned at the same time would disturb each other.


def start(job: Job) -> dict[str, str]:
    """Returns the versions."""
    versions = {"jbs": jbs.__version__, "JAX": jax.__version__}
    if job.gib and on_gpu():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions["Triton"] = importlib.metadata.version("triton")
    elif job.gib and not TINY:
        raise SystemExit("the GPU benchmarks need JAX's CUDA wheels and the triton backend")
    return versions


def on_gpu() -> bool:
    return jbs.current_backend() == "triton"


def portable() -> contextlib.AbstractContextManager[Any]:
    """Turns Hopper's fast path off. A tiny run on a CPU keeps its backend."""
    return jbs.use_backend("portable") if on_gpu() else contextlib.nullcontext()


def cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
    """A tiny run on a CPU takes XLA's attention in its place."""
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn" if on_gpu() else "xla", **options)


@jax.jit
def _relative_error(result: jax.Array, expected: jax.Array) -> jax.Array:
    result, expected = result.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.square(result - expected).sum() / jnp.square(expected).sum())


def relative_error(result: Any, expected: Any) -> float:
    """The largest among the leaves."""
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True)
    return float(np.max([_relative_error(*pair) for pair in pairs]))


def memory_of(compiled: jax.stages.Compiled) -> dict[str, int]:
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {"temporaries": memory.temp_size_in_bytes, "peak": held + memory.temp_size_in_bytes}


def compiling(autotuned: bool) -> contextlib.AbstractContextManager[None]:
    """XLA times candidate kernels as it compiles, so a peer in plain JAX must compile while the GPU is idle."""
    return channel.alone() if autotuned else contextlib.nullcontext()


def compile_ahead(fn: Callable[..., Any], *args: Any) -> Future[jax.stages.Compiled]:
    """Lowers `fn` now. XLA then compiles and autotunes it on another thread, while the caller lowers the next one."""

    def compile_alone(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        with channel.alone():
            return lowered.compile()

    return _compiler.submit(compile_alone, jax.jit(fn).lower(*args))


def compiled_contender(label: Record, program: jax.stages.Compiled, args: Sequence[Any]) -> timing.Contender:
    """The caller has checked the program's result, and put its error in `label`."""
    batch = functools.partial(timing.batch, lambda: program(*args), jax.block_until_ready)
    return timing.Contender(label._replace(**memory_of(program)), batch)


def reference_jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a reference, whose products must be exact, and need not be autotuned."""

    def exact(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return fn(*args)

    return jax.jit(exact, compiler_options=UNTUNED)


def checked(
    label: Record,
    fn: Callable[..., Any],
    args: Sequence[Any],
    expected: Any,
    *,
    part: Callable[[Any], Any] = lambda x: x,
    autotuned: bool = False,
    compiler_options: dict[str, Any] | None = None,
) -> tuple[Record, timing.Call]:
    """Compiles `jax.jit(fn)`, and compares that `part` of its result with `expected`."""
    jitted = jax.jit(fn, compiler_options=compiler_options)
    jax.block_until_ready((args, expected))
    with compiling(autotuned):
        result = jax.block_until_ready(jitted(*args))
    error, result = relative_error(part(result), expected), None
    return label._replace(error=error, **memory_of(jitted.lower(*args).compile())), lambda: jitted(*args)


def contender(*args: Any, **options: Any) -> timing.Contender:
    """Takes the arguments of `checked`. The call is timed later, so it must not depend on a `with` block."""
    label, call = checked(*args, **options)
    return timing.Contender(label, functools.partial(timing.batch, call, jax.block_until_ready))


def record(label: Record, *args: Any, optional: bool = False, **options: Any) -> None:
    """Times a function that has been `checked`."""

    def measure() -> dict[str, Any]:
        measured, call = checked(label, *args, **options)
        return measured._asdict() | {"seconds": timing.median_seconds(call, jax.block_until_ready)}

    channel.attempt(label, measure, optional=optional)


def normal(seed: int, shape: Sequence[int], dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


@jax.jit
def masked(dense: jax.Array, mask: Any, fill: float = 0) -> jax.Array:
    """Square matrices with `fill` outside the blocks of `mask`."""
    block = dense.shape[-1] // len(mask)
    return jnp.where(mask.repeat(block, 0).repeat(block, 1), dense, fill)


def blocks_of(dense: jax.Array, mask: np.ndarray) -> jax.Array:
    """The stored blocks, by plain indexing."""
    return _take_blocks(dense, np.flatnonzero(mask), len(mask))


@functools.partial(jax.jit, static_argnums=2)
def _take_blocks(dense: jax.Array, cells: jax.Array, grid: int) -> jax.Array:
    *batch, size, _ = dense.shape
    tiled = dense.reshape((*batch, grid, size // grid, grid, size // grid)).swapaxes(-3, -2)
    return tiled.reshape((*batch, grid * grid, size // grid, size // grid))[..., cells, :, :]
