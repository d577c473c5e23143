"""Checks a whole program, such as a `vmap` of a gradient, against the same program on a reference in float64."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.reference import _plain_float64, assert_close


def in_float64(fn, *args):
    def widened(x):
        return np.asarray(x, np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else np.asarray(x)

    with _plain_float64():
        return jax.device_get(jax.jit(fn)(*jax.tree.map(widened, args)))


def assert_all_close(actual, expected, **options):
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_close(ours, theirs, **options)


def check_program(program, fn, reference, *args, **options):
    """`program` takes `fn` or `reference`, and then `args`. Unlike `check`, this adds no derivative of its own."""
    expected = in_float64(lambda *args: program(reference, *args), *args)
    assert_all_close(jax.jit(lambda *args: program(fn, *args))(*args), expected, **options)


def other_derivatives(with_gradients, scalar):
    """Programs of `(fn, floats, tangents, integers)` for forward mode and second order, by name.

    `scalar(fn)` reduces `fn` to a number, and `with_gradients(fn)` returns its gradients second.
    """

    def jvp(fn, floats, tangents, integers):
        return jax.jvp(lambda *floats: fn(*floats, integers), floats, tangents)

    return {
        "jvp": jvp,
        "jvp of grad": lambda fn, *x: jvp(with_gradients(fn), *x),
        "grad of jvp": lambda fn, *x: jax.grad(lambda *x: jvp(scalar(fn), *x)[1], (0, 1))(*x),
        "grad of grad": lambda fn, floats, tangents, integers: jax.vjp(
            lambda *floats: with_gradients(fn)(*floats, integers)[1], *floats
        )[1](tangents),
    }
