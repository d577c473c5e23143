"""Bad input to `jbs.moe` raises an error that names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.errors import check_refused, ones

pytestmark = pytest.mark.once

EXPERTS = np.zeros((6, 2), np.int32)
GOOD = {
    "x": ones(6, 4),
    "experts": EXPERTS,
    "weights": ones(6, 2),
    "gate": ones(3, 4, 5),
    "up": ones(3, 4, 5),
    "down": ones(3, 5, 4),
}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": ones(6, 4, dtype=np.int32)}, TypeError, "x must be float32, bfloat16 or float16, got int32"),
        ({"x": ones(6, 7)}, ValueError, r"up must be \[E, 7, N\].*\(3, 4, 5\)"),
        ({"experts": np.float32(EXPERTS)}, TypeError, "experts must be integers, got float32"),
        ({"experts": EXPERTS[:5], "weights": ones(5, 2)}, ValueError, r"experts.*\(5, 2\)"),
        ({"experts": EXPERTS[:, 0], "weights": ones(6)}, ValueError, r"experts.*\(6,\)"),
        ({"weights": ones(6, 1)}, ValueError, r"weights.*\(6, 1\)"),
        ({"weights": None}, TypeError, "weights must be a dense array, got NoneType"),
        ({"weights": ones(6, 2, dtype=np.complex64)}, TypeError, "weights.*complex64"),
        ({"gate": ones(3, 4, 6)}, ValueError, r"gate.*\(3, 4, 6\)"),
        ({"gate": ones(3, 4, 5, dtype=np.float16)}, TypeError, "gate.*float16"),
        ({"up": None}, TypeError, "up must be a dense array, got NoneType"),
        ({"up": ones(4, 5)}, ValueError, r"up.*\(4, 5\)"),
        ({"down": ones(3, 4, 5)}, ValueError, r"down.*\(3, 4, 5\)"),
        ({"down": ones(2, 5, 4)}, ValueError, r"down.*\(2, 5, 4\)"),
        ({"down": ones(3, 5, 4, dtype=np.float16)}, TypeError, "down.*float16"),
        ({"biases": (None, None)}, TypeError, "biases must be a tuple of three"),
        ({"biases": ones(3, 5)}, TypeError, "biases must be a tuple of three"),
        ({"biases": (None, ones(5), None)}, ValueError, r"bias.*\(5,\)"),
        ({"biases": (None, None, ones(3, 5))}, ValueError, r"bias.*\(3, 5\)"),
        ({"biases": (ones(3, 5), None, None), "gate": None}, ValueError, "must be None, since gate is None"),
        ({"activation": "silu"}, TypeError, r"activation must be a function of \(g, u\), got str"),
        ({"activation": lambda u: u}, TypeError, r"activation must be a function of \(g, u\)"),
        ({"activation": jax.nn.gelu}, TypeError, "its second parameter is the option approximate"),
        ({"activation": lambda g, u: g * u, "gate": None}, TypeError, r"activation must be a function of \(u\)"),
        ({"activation": lambda g, u: jnp.concatenate([g, u], None)}, ValueError, "activation must be elementwise"),
        ({"activation": lambda g, u: (g, u)}, TypeError, "activation must be a dense array, got tuple"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_errors(change, error, message):
    check_refused(lambda: jbs.moe(**GOOD | change), error, message)


@pytest.mark.parametrize("fn", [lambda g: g / g.max(), lambda g: jax.nn.standardize(g, axis=None)], ids=["max", "mean"])
def test_an_activation_that_reduces_over_the_tokens(fn):
    x, w = jnp.ones((3, 4)), jnp.ones((2, 4, 4))
    with pytest.raises(ValueError, match="activation must be elementwise"):
        jbs.moe(x, jnp.zeros((3, 1), int), jnp.ones((3, 1)), w, w, w, activation=lambda g, u: fn(g) * u)
