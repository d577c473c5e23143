"""Times `jbs.ragged_dot`, and `jax.lax.ragged_dot` under each of XLA's flags for it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jbs
from benchmarks.harness.results import JBS, PORTABLE, Record
from benchmarks.harness.with_jax import normal, portable, record
from benchmarks.ragged_dot.workloads import EXPERTS, GROUPS, INNER, OPERATIONS, OUTER, PASSES, ROWS

FLAGS = {
    "default flags": {},
    "cuDNN fusion": {"xla_gpu_experimental_use_ragged_dot_fusion": True},
    "grouped GEMM": {"xla_gpu_experimental_use_ragged_dot_grouped_gemm": True, "xla_gpu_enable_cublaslt": True},
}


@functools.cache  # so that all the groups share a compiled program
def passes(product: Callable[..., jax.Array]) -> list[Callable[..., Any]]:
    def both(x: jax.Array, w: jax.Array, sizes: jax.Array, g: jax.Array) -> Any:
        result, pullback = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
        return result, *pullback(g)

    return [lambda x, w, sizes, _: (product(x, w, sizes),), both]


@jax.jit
def group_by_group(x: jax.Array, w: jax.Array, sizes: jax.Array, g: jax.Array) -> tuple[jax.Array, ...]:
    """The result and both gradients, from products with the rows of other groups set to zero."""

    def step(sums: Any, group: Any) -> Any:
        begin, end, matrix = group
        is_own = ((jnp.arange(ROWS) >= begin) & (jnp.arange(ROWS) < end))[:, None]
        own_x, own_g = jnp.where(is_own, x, 0), jnp.where(is_own, g, 0)
        return (sums[0] + own_x @ matrix, sums[1] + own_g @ matrix.T), own_x.T @ own_g

    sums, dw = jax.lax.scan(step, (0 * g, 0 * x), (sizes.cumsum() - sizes, sizes.cumsum(), w))
    return *sums, dw


def timer(groups: str) -> Callable[..., None]:
    """A function that times both passes of a product on these groups."""
    x, w, g = normal(0, (ROWS, INNER)), normal(1, (EXPERTS, INNER, OUTER)), normal(2, (ROWS, OUTER))
    args = x, w, jnp.asarray(GROUPS[groups]), g
    expected = group_by_group(*args)

    def time(product: Callable[..., jax.Array], library: str, form: str = "", **options: Any) -> None:
        for (step, count), fn in zip(PASSES.items(), passes(product), strict=True):
            label = Record(f"{groups}, {step}", library, form, amount=count * OPERATIONS)
            record(label, fn, args, expected[:count], **options)

    return time


def ours(groups: str) -> None:
    time = timer(groups)
    time(jbs.ragged_dot, JBS)
    with portable():
        time(jbs.ragged_dot, JBS, PORTABLE)


def plain(groups: str) -> None:
    """XLA's experimental flags do not work in every version, so their failure is no failure of the run."""
    time = timer(groups)
    for form, flags in FLAGS.items():
        time(jax.lax.ragged_dot, "JAX", form, compiler_options=flags, autotuned=True, optional=bool(flags))
