"""Times `jbs.ragged_dot`, and `jax.lax.ragged_dot` under each of XLA's flags for it."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from benchmarks.jax_side import normal, record
from benchmarks.models.workloads import EXPERTS, GROUPS, INNER, OPERATIONS, OUTER, PASSES, ROWS, name

FORMS = {
    "JAX, default flags": {},
    "JAX, cuDNN fusion": {"xla_gpu_experimental_use_ragged_dot_fusion": True},
    "JAX, grouped GEMM": {"xla_gpu_experimental_use_ragged_dot_grouped_gemm": True, "xla_gpu_enable_cublaslt": True},
}


def passes(product: Callable[..., jax.Array]) -> list[Callable[..., Any]]:
    def both(x: jax.Array, w: jax.Array, sizes: jax.Array, g: jax.Array) -> Any:
        result, pullback = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
        return result, *pullback(g)

    return [lambda x, w, sizes, _: (product(x, w, sizes),), both]


def group_by_group(sizes: np.ndarray, x: jax.Array, w: jax.Array, g: jax.Array) -> tuple[jax.Array, ...]:
    """The result and both gradients, from products with the rows of other groups set to zero."""

    def step(totals: Any, group: Any) -> Any:
        begin, end, matrix = group
        is_own = ((jnp.arange(ROWS) >= begin) & (jnp.arange(ROWS) < end))[:, None]
        own_x, own_g = jnp.where(is_own, x, 0), jnp.where(is_own, g, 0)
        return (totals[0] + own_x @ matrix, totals[1] + own_g @ matrix.T), own_x.T @ own_g

    totals, dw = jax.lax.scan(step, (0 * g, 0 * x), (sizes.cumsum() - sizes, sizes.cumsum(), w))
    return *totals, dw


def workload(groups: str) -> None:
    shapes = (ROWS, INNER), (EXPERTS, INNER, OUTER), (ROWS, OUTER)
    x, w, g = (normal(seed, shape, jnp.bfloat16) for seed, shape in enumerate(shapes))
    args, exact = (x, w, jnp.asarray(GROUPS[groups]), g), jax.jit(group_by_group)(GROUPS[groups], x, w, g)

    def time(library: str, product: Callable[..., jax.Array], step: str, **options: Any) -> None:
        fn, count = dict(zip(PASSES, passes(product), strict=True))[step], PASSES[step]
        record(library, name(groups, step), fn, args, exact[:count], amount=count * OPERATIONS, **options)

    for step in PASSES:
        time("jbs", jbs.ragged_dot, step)
        with jbs.use_backend("portable"):
            time("portable", jbs.ragged_dot, step)
        for library, flags in FORMS.items():
            try:
                time(library, jax.lax.ragged_dot, step, compiler_options=flags)
            except (jax.errors.JaxRuntimeError, AssertionError) as error:
                print(f"\n{library} fails on {name(groups, step)}: {str(error)[:200]}", file=sys.stderr)
