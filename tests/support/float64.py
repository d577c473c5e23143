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
