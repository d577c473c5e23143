"""The places in a program where an operation can stand.

A context turns a `Case` into a function from its arguments and a cotangent to its result and its gradients.
"""

import dataclasses
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp

EXAMPLES = 3


@dataclasses.dataclass
class Context:
    """
    Attributes:
        program: Takes a `Case`.
        is_stacked: Whether the function takes all the examples along a first axis, or is called for each.
        options: For `jax.jit`.
        rounds: How often each call is made before any is waited for.
    """

    program: Callable
    is_stacked: bool = True
    options: dict = dataclasses.field(default_factory=dict)
    rounds: int = 1

    def jitted(self, case):
        return jax.jit(self.program(case), **self.options)


def with_gradients(fn, has_gradient):
    def both(arguments, cotangent):
        floats = {n: x for n, x in enumerate(arguments) if has_gradient and jnp.issubdtype(x.dtype, jnp.floating)}
        if not floats:
            return fn(*arguments), {}
        result, pullback = jax.vjp(lambda floats: fn(*(floats.get(n, x) for n, x in enumerate(arguments))), floats)
        return result, *pullback(cotangent)

    return both


def kernels_in(lowered):
    from jbs.launch.kernel import LABEL  # It imports Triton, which must wait until the interpreter has been set up.

    return set(re.findall(rf'\b{LABEL} = "(\w+)_kernel"', lowered.as_text()))


def alone(case):
    return with_gradients(case.fn, case.has_gradient)


def scan_of_outputs(case):
    return lambda *stacks: jax.lax.map(lambda example: alone(case)(*example), stacks)


def scan_of_residuals(case, wrap=lambda fn: fn):
    return with_gradients(lambda *stacks: jax.lax.map(lambda x: wrap(case.fn)(*x), stacks), case.has_gradient)


def example_of(stacks, index):
    return jax.tree.map(lambda x: x[index], stacks)


def nan_results(case, stacks):
    """Stacked results of NaN, which XLA cannot see through."""
    shapes = jax.eval_shape(scan_of_outputs(case), *stacks)
    return jax.lax.optimization_barrier(jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), shapes))


def written(case, stacks, results, index):
    return jax.tree.map(lambda x, y: x.at[index].set(y), results, alone(case)(*example_of(stacks, index)))


def while_loop(case):
    def program(*stacks):
        end = jax.lax.optimization_barrier(jnp.int32(EXAMPLES))
        return jax.lax.while_loop(
            lambda state: state[0] < end,
            lambda state: (state[0] + 1, written(case, stacks, state[1], state[0])),
            (jnp.int32(0), nan_results(case, stacks)),
        )[1]

    return program


def cond(case):
    """Each example takes the branch once, and skips it once."""

    def program(*stacks):
        def turn(index, results):
            return jax.lax.cond(index % 2 == 0, lambda x: written(case, stacks, x, index // 2), lambda x: x, results)

        return jax.lax.fori_loop(0, 2 * EXAMPLES, turn, nan_results(case, stacks))

    return program


def slices_of_stacks(case):
    def program(*stacks):
        results = nan_results(case, stacks)
        for index in range(EXAMPLES):
            results = written(case, stacks, results, index)
        return results

    return program


def slices_of_vectors(case):
    """Each array starts one entry into a vector, as after an odd one in `ravel_pytree`. Results keep that entry."""

    def vector(x):
        return jax.lax.optimization_barrier(jnp.pad(x.ravel(), (1, 0)))

    def program(*example):
        results = alone(case)(*jax.tree.map(lambda x: vector(x)[1:].reshape(x.shape), example))
        return jax.tree.map(lambda x: jax.lax.dynamic_update_slice(vector(jnp.zeros_like(x)), x.ravel(), (1,)), results)

    return program


GRAPHS = {
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,CUBLAS,CUBLASLT,WHILE,CONDITIONAL,DYNAMIC_SLICE_FUSION",
}

CONTEXTS = {
    "calls in flight": Context(alone, is_stacked=False, rounds=4),
    "scan of outputs": Context(scan_of_outputs),
    "scan of residuals": Context(scan_of_residuals),
    "scan with checkpoint": Context(lambda case: scan_of_residuals(case, jax.checkpoint)),
    "while_loop": Context(while_loop),
    "cond": Context(cond),
    "vmap": Context(lambda case: jax.vmap(alone(case))),
    "donated": Context(alone, is_stacked=False, options={"donate_argnums": (0, 1)}),
    "slices of stacks": Context(slices_of_stacks),
    "slices of vectors": Context(slices_of_vectors, is_stacked=False),
    "CUDA graph": Context(alone, is_stacked=False, options={"compiler_options": GRAPHS}, rounds=3),
    "CUDA graph of a scan": Context(scan_of_outputs, options={"compiler_options": GRAPHS}, rounds=3),
}
