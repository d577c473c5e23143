"""Bad input to the mask constructors raises an error that says what to change."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks

pytestmark = pytest.mark.once


FULL = jbs.Layout.full((16, 16), 16)
CASES = [
    (
        lambda: functools.reduce(lambda m, n: m & masks.causal() | masks.window(n), range(1500), FULL),
        ValueError,
        "64 terms",
    ),
    (lambda: masks.window(-1), ValueError, "left must not be negative"),
    (lambda: masks.window((3, 2)), TypeError, r"write window\(\*pair\)"),
    (lambda: masks.from_fn(lambda i, j, a: a[i] == a[j], np.array([1, 2**32 + 1])), ValueError, "data must fit int32"),
    (lambda: masks.segments(np.array([2**40])), ValueError, "must fit int32"),
    (lambda: masks.tokens(np.arange(4)), TypeError, "q must be boolean"),
    (lambda: masks.causal() and masks.window(1), TypeError, r"combine masks with & and \|"),
    (lambda: jax.jit(lambda n: masks.prefix(n).to_layout((32, 32), 16))(3), TypeError, "capacity"),
    (lambda: masks.from_mod(lambda b, h, i, j: jnp.ones(3)[i, j] > 0), IndexError, "Too many indices"),
    (lambda: masks.from_mod(lambda b, h, i, j: j < b).to_dense((2, 2), heads=2), ValueError, "uses b"),
    (lambda: (FULL & ~masks.from_mod(lambda b, h, i, j: j < h)).to_layout((16, 16), 16), ValueError, "uses h"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        jax.make_jaxpr(call)()
