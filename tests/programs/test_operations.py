"""Every operation inside every context, on a GPU, against plain JAX in float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs.core import device
from tests.programs.contexts import CONTEXTS, EXAMPLES, example_of, kernels_in, with_gradients
from tests.programs.operations import CASES
from tests.support.reference import TOLERANCE, row_scales

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")]


def stacked(examples):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *examples)


@functools.lru_cache(maxsize=1)
def examples_of(name):
    """The stacked arguments and cotangents, and what is expected of them."""
    case, rng = CASES[name], np.random.default_rng(0)
    arguments = [tuple(draw(rng) for draw in case.arguments) for _ in range(EXAMPLES)]
    shapes = jax.eval_shape(case.fn, *arguments[0])
    examples = [
        (x, jax.tree.map(lambda y: rng.standard_normal(y.shape, np.float32).astype(y.dtype), shapes)) for x in arguments
    ]

    @jax.jit
    def reference(*example):
        wide = jax.tree.map(lambda x: x.astype(jnp.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x, example)
        return jax.tree.map(jnp.float32, with_gradients(case.reference, case.has_gradient)(*wide))

    with jax.enable_x64():
        expected = [reference(*example) for example in examples]
    return stacked(examples), stacked(expected)


@jax.jit
def errors(actual, expected):
    """The worst of each array, as a share of its row. NaN stays NaN."""

    def worst(x, y):
        x = x.ravel()[-y.size :].reshape(y.shape).astype(jnp.float32)
        return jnp.where(x == y, 0, jnp.abs(x - y) / row_scales(y, xp=jnp)).max()

    return jax.tree.map(worst, actual, expected)


@pytest.mark.parametrize("where", CONTEXTS)
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in CASES])
def test_operation(name, where):
    case, context = CASES[name], CONTEXTS[where]
    if case.needs_hopper and not device.attached().is_hopper:
        pytest.skip("needs a Hopper GPU")
    stacks, expected = examples_of(name)
    calls = [...] if context.is_stacked else range(EXAMPLES)
    given = [example_of(stacks, call) for call in calls]
    with jbs.use_backend(case.backend):
        lowered = context.jitted(case).lower(*given[0])
    assert kernels_in(lowered) == set(case.kernels.split())
    compiled = lowered.compile()
    results = [compiled(*example) for _ in range(context.rounds) for example in given]
    for call, result in zip([*calls] * context.rounds, results, strict=True):
        found = errors(result, example_of(expected, call))
        for (path, error), x in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(result), strict=True):
            assert float(error) <= case.looseness * TOLERANCE[x.dtype.name], (call, jax.tree_util.keystr(path))
    if where != "donated":  # A kernel that works in place must not have been handed an argument.
        assert jax.tree.all(jax.tree.map(jnp.array_equal, given[0], example_of(stacks, calls[0])))


DIFFERENTIABLE = [
    name for name, case in CASES.items() if case.has_gradient and not re.search("attention|selected", case.kernels)
]


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in DIFFERENTIABLE])
def test_forward_mode_in_a_scan(name):
    """Each example's tangents are the arguments of the next."""
    case, (stacks, _) = CASES[name], examples_of(name)[0]

    def tangents(fn, stacks):
        def one(pair):
            floats = [{n: x for n, x in enumerate(xs) if jnp.issubdtype(x.dtype, jnp.floating)} for xs in pair]
            return jax.jvp(lambda y: fn(*(y.get(n, x) for n, x in enumerate(pair[0]))), floats[:1], floats[1:])[1]

        return jax.lax.map(one, (stacks, [jnp.roll(x, 1, 0) for x in stacks]))

    with jbs.use_backend(case.backend):
        actual = jax.jit(tangents, static_argnums=0)(case.fn, stacks)
    with jax.enable_x64():
        wide = [x.astype(jnp.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in stacks]
        expected = jax.tree.map(jnp.float32, jax.jit(tangents, static_argnums=0)(case.reference, wide))
    for error, x in zip(*map(jax.tree.leaves, (errors(actual, expected), actual)), strict=True):
        assert float(error) <= 2 * case.looseness * TOLERANCE[x.dtype.name]  # A product's is a sum of two roundings.
