"""The output layer under `vmap`, `scan` and `checkpoint`, in forward mode and to the second order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.output_layer.checks import POSITIONAL, normal, positional_arguments
from tests.support.float64 import check_program, other_derivatives

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("form", POSITIONAL)]

FLOATS = (0, 1, 2, 3)
AXES = {
    "hidden": (0, None, None, None, None),
    "weight": (None, 0, None, None, None),
    "bias": (None, None, 0, None, None),
    "weights or temperature": (None, None, None, 0, None),
    "labels": (None, None, None, None, 0),
    "tokens": (0, None, None, 0, 0),
    "all": (0, 0, 0, 0, 0),
    "inner axes": (1, 2, 1, 1, 1),
}


def mapped_arguments(rng, axes):
    examples = zip(*(positional_arguments(rng) for _ in range(3)), strict=True)
    return [x[0] if axis is None else np.stack(x, axis) for x, axis in zip(examples, axes, strict=True)]


def scalar(fn):
    """A sum whose cotangents differ from row to row."""
    return lambda *args: jnp.exp(fn(*args) / 4).sum()


def with_gradients(fn):
    return jax.value_and_grad(scalar(fn), FLOATS)


@pytest.mark.parametrize("over", AXES)
def test_grad_of_vmap(rng, form, over):
    def program(fn, *args):
        return with_gradients(jax.vmap(fn, AXES[over]))(*args)

    check_program(program, *POSITIONAL[form], *mapped_arguments(rng, AXES[over]))


@pytest.mark.parametrize("over", AXES)
def test_vmap_of_grad(rng, form, over):
    def program(fn, *args):
        return jax.vmap(with_gradients(fn), AXES[over])(*args)

    check_program(program, *POSITIONAL[form], *mapped_arguments(rng, AXES[over]))


def test_vmap_of_vmap(rng, form):
    axes = (0, 0, None, None, 0)

    def program(fn, *args):
        return with_gradients(jax.vmap(jax.vmap(fn, AXES["weight"]), (0, None, None, None, 0)))(*args)

    check_program(program, *POSITIONAL[form], *mapped_arguments(rng, axes))


@pytest.mark.parametrize("argument", FLOATS)
def test_the_gradient_of_one_argument_alone(rng, form, argument):
    check_program(lambda fn, *x: jax.grad(scalar(fn), argument)(*x), *POSITIONAL[form], *positional_arguments(rng))


@pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd], ids=["reverse", "forward"])
def test_jacobians(rng, form, jacobian):
    arguments = positional_arguments(rng, (3,), 4, 5)
    check_program(lambda fn, *x: jacobian(fn, FLOATS)(*x), *POSITIONAL[form], *arguments, floor=0.1)


DERIVATIVES = other_derivatives(with_gradients, scalar)


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_other_derivatives(rng, form, derivative):
    *floats, labels = positional_arguments(rng)
    floats[0][labels < 0] = np.nan
    tangents = tuple(normal(rng, *x.shape) / 4 for x in floats)
    check_program(DERIVATIVES[derivative], *POSITIONAL[form], tuple(floats), tangents, labels)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.checkpoint], ids=["plain", "checkpoint"])
def test_scan_over_microbatches(rng, form, wrap):
    def program(fn, *args):
        def scanned(hidden, weight, bias, scales, labels):
            return jax.lax.map(lambda x: wrap(fn)(x[0], weight, bias, *x[1:]), (hidden, scales, labels))

        return with_gradients(scanned)(*args)

    check_program(program, *POSITIONAL[form], *mapped_arguments(rng, AXES["tokens"]))


def test_a_pullback_may_be_called_twice(rng, form):
    def program(fn, *args):
        result, pullback = jax.vjp(lambda *floats: fn(*floats, args[-1]), *args[:-1])
        return pullback(jnp.ones_like(result)), pullback(-result)

    check_program(program, *POSITIONAL[form], *positional_arguments(rng))


def test_eager_gradients(rng, form):
    arguments, step = positional_arguments(rng), with_gradients(POSITIONAL[form][0])
    for eager, jitted in zip(*map(jax.tree.leaves, (step(*arguments), jax.jit(step)(*arguments))), strict=True):
        np.testing.assert_allclose(eager, jitted, rtol=0, atol=2e-5 * np.abs(jitted).max())
