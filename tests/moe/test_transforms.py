"""`jbs.moe` under `vmap`, `scan` and `checkpoint`, in forward mode and to the second order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.moe.checks import POSITIONAL, positional_arguments
from tests.support.float64 import assert_all_close, check_program, in_float64, other_derivatives

pytestmark = pytest.mark.slow

NAMES = "x", "weights", "gate", "up", "down", "up_bias", "down_bias", "experts"
FLOATS = tuple(range(7))
AXES = {name: tuple(0 if other == name else None for other in NAMES) for name in NAMES} | {
    "tokens": (0, 0, None, None, None, None, None, 0),
    "layers": (None, None, 0, 0, 0, 0, 0, None),
    "all": (0,) * 8,
    "inner axes": (1, 2, 1, 2, 3, 1, 2, 1),
}


def mapped_arguments(rng, axes):
    examples = zip(*(positional_arguments(rng) for _ in range(3)), strict=True)
    return [x[0] if axis is None else np.stack(x, axis) for x, axis in zip(examples, axes, strict=True)]


def scalar(fn):
    return lambda *args: jnp.exp(fn(*args) / 4).sum()


def with_gradients(fn):
    return jax.value_and_grad(scalar(fn), FLOATS)


@pytest.mark.parametrize("over", AXES)
def test_grad_of_vmap(rng, over):
    arguments = mapped_arguments(rng, AXES[over])
    check_program(lambda fn, *x: with_gradients(jax.vmap(fn, AXES[over]))(*x), *POSITIONAL, *arguments)


@pytest.mark.parametrize("over", AXES)
def test_vmap_of_grad(rng, over):
    arguments = mapped_arguments(rng, AXES[over])
    check_program(lambda fn, *x: jax.vmap(with_gradients(fn), AXES[over])(*x), *POSITIONAL, *arguments)


def test_vmap_of_vmap(rng):
    def program(fn, *args):
        return with_gradients(jax.vmap(jax.vmap(fn, AXES["layers"]), AXES["tokens"]))(*args)

    check_program(program, *POSITIONAL, *mapped_arguments(rng, AXES["all"]))


@pytest.mark.parametrize("name", NAMES[:-1])
def test_the_gradient_of_one_argument_alone(rng, name):
    check_program(lambda fn, *x: jax.grad(scalar(fn), NAMES.index(name))(*x), *POSITIONAL, *positional_arguments(rng))


@pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd], ids=["reverse", "forward"])
def test_jacobians(rng, jacobian):
    check_program(lambda fn, *x: jacobian(fn, FLOATS)(*x), *POSITIONAL, *positional_arguments(rng, (3,), (2, 3, 4)))


DERIVATIVES = other_derivatives(with_gradients, scalar)


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_other_derivatives(rng, derivative):
    *floats, experts = positional_arguments(rng)
    experts[4], floats[0][4], floats[1][4] = -1, np.nan, np.nan
    tangents = tuple(rng.normal(size=x.shape).astype(np.float32) / 4 for x in floats)
    check_program(DERIVATIVES[derivative], *POSITIONAL, tuple(floats), tangents, experts)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.checkpoint], ids=["plain", "checkpoint"])
def test_scan_over_layers(rng, wrap):
    def program(fn, *args):
        def scanned(x, *layers):
            return jax.lax.scan(lambda x, layer: (jnp.tanh(x + wrap(fn)(x, *layer)), None), x, layers)[0]

        return with_gradients(scanned)(*args)

    check_program(program, *POSITIONAL, *mapped_arguments(rng, (None, *[0] * 7)))


def test_eager_gradients(rng):
    arguments, (ours, reference) = positional_arguments(rng), map(with_gradients, POSITIONAL)
    assert_all_close(ours(*arguments), in_float64(reference, *arguments))
