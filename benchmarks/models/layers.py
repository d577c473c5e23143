"""Times `SparseLinear` against `nnx.Linear`. Both compute and keep their weights in bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jbs
from benchmarks.jax_side import normal, record
from benchmarks.models.workloads import LINEAR

TOKENS, SHAPE, BLOCK, DENSITY = 8192, (4096, 16_384), 128, 0.25


def with_gradients(layer: nnx.Module) -> tuple[Any, Any]:
    """A function for the output and the gradients of the input, kernel and bias; and the state that it takes."""
    graph, *state = nnx.split(layer, nnx.Param, ...)

    def both(state: Any, x: jax.Array, g: jax.Array) -> Any:
        y, pullback = jax.vjp(lambda params, x: nnx.merge(graph, params, state[1])(x), state[0], x)
        of_params, of_x = pullback(g)
        return y, of_x, of_params["kernel"][...], of_params["bias"][...]

    return both, state


def workload() -> None:
    layout, options = jbs.layouts.random(jax.random.key(0), SHAPE, BLOCK, DENSITY), {"param_dtype": jnp.bfloat16}
    sparse = jbs.nn.SparseLinear(*SHAPE, layout, rngs=nnx.Rngs(0), **options)
    dense = nnx.Linear(*SHAPE, rngs=nnx.Rngs(0), **options)
    dense.kernel[...] = jbs.to_dense(sparse.weight)
    x, g = (normal(seed, (TOKENS, size), jnp.bfloat16) for seed, size in enumerate(SHAPE))
    expected = g @ dense.kernel[...].T, x.T @ g, g.sum(0)
    for library, layer, stored in (("jbs", sparse, jbs.to_sparse(expected[1], layout)), ("Flax", dense, expected[1])):
        fn, state = with_gradients(layer)
        record(library, LINEAR, fn, (state, x, g), (x @ dense.kernel[...], expected[0], stored, expected[2]))
