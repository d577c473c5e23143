"""Times `SparseLinear` against `nnx.Linear`, and a transformer's training step."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jbs
from benchmarks.harness import channel, timing
from benchmarks.harness.jobs import sized
from benchmarks.harness.results import JBS, Record
from benchmarks.harness.with_jax import compiling, memory_of, normal, record, relative_error
from benchmarks.models import transformer
from benchmarks.models.workloads import LINEAR, VARIANTS, Variant

TOKENS, SHAPE = sized((8192, (4096, 16_384)), (64, (256, 512)))
BLOCK, DENSITY = 128, 0.25


def with_gradients(layer: nnx.Module) -> tuple[Any, Any]:
    """A function for the output and the gradients of the input, kernel and bias; and the state that it takes."""
    graph, *state = nnx.split(layer, nnx.Param, ...)

    def both(state: Any, x: jax.Array, g: jax.Array) -> Any:
        y, pullback = jax.vjp(lambda params, x: nnx.merge(graph, params, state[1])(x), state[0], x)
        of_params, of_x = pullback(g)
        return y, of_x, of_params["kernel"][...], of_params["bias"][...]

    return both, state


def sparse_linear() -> None:
    """Both layers compute and keep their weights in bfloat16."""
    layout, options = jbs.layouts.random(jax.random.key(0), SHAPE, BLOCK, DENSITY), {"param_dtype": jnp.bfloat16}
    sparse = jbs.nn.SparseLinear(*SHAPE, layout, rngs=nnx.Rngs(0), **options)
    dense = nnx.Linear(*SHAPE, rngs=nnx.Rngs(0), **options)
    dense.kernel[...] = kernel = jbs.to_dense(sparse.weight)
    x, g = (normal(seed, (TOKENS, size)) for seed, size in enumerate(SHAPE))
    with compiling(autotuned=True):  # XLA reuses its choices for these products in `nnx.Linear`.
        y, dx, dw = jax.block_until_ready((x @ kernel, g @ kernel.T, x.T @ g))
    for library, layer, stored in ((JBS, sparse, jbs.to_sparse(dw, layout)), ("nnx.Linear", dense, dw)):
        fn, state = with_gradients(layer)
        record(Record(LINEAR, library), fn, (state, x, g), (y, dx, stored, g.sum(0)), autotuned=library != JBS)


def transformers() -> None:
    """Each variant's first losses must agree with those of the plain one on jbs's attention.

    All compile in one process, so that XLA chooses the same kernels for the dense products that they share.
    """
    wanted = [variant for variant in VARIANTS if channel.is_wanted(variant.label)]
    programs: dict[Variant, Future[jax.stages.Compiled]] = {}
    with ThreadPoolExecutor(len(VARIANTS)) as pool:
        for variant in dict.fromkeys((*(Variant(x.heads) for x in wanted), *wanted)):
            with channel.reporting(variant.label.key):
                programs[variant] = pool.submit(transformer.lowered_step(variant).compile)
    batch = transformer.batch()

    @functools.cache
    def expected(heads: int) -> jax.Array:
        program, state = programs[Variant(heads)].result(), transformer.initial_state(Variant(heads))
        return jax.block_until_ready(program(state, *batch)[1])

    def measure(variant: Variant) -> dict[str, Any]:
        reference, program = expected(variant.heads), programs[variant].result()
        state = transformer.initial_state(variant)

        def call() -> jax.Array:
            nonlocal state
            state, losses = program(state, *batch)
            return losses

        with channel.alone():  # A step is long enough to disturb the worker that is timed next.
            error = relative_error(call(), reference)
            seconds = timing.median_seconds(call, jax.block_until_ready, batches=3)
        return {"seconds": seconds, "error": error} | memory_of(program)

    for variant in programs:
        channel.attempt(variant.label, functools.partial(measure, variant))
