"""Bad input to the elementwise operations raises an error that says what to change."""

import jax.numpy as jnp
import pytest

import jbs
from tests.support.errors import check_refused, ones, sparse

pytestmark = pytest.mark.once
CASES = [
    (lambda: jbs.block_norms(ones(32, 32)), TypeError, "block is required"),
    (lambda: sparse(16, 16) + 1, TypeError, "x.map"),
    (lambda: ones(16, 16) - sparse(16, 16), TypeError, "to_dense"),
    (lambda: sparse(32, 32) + sparse(32, 32, block=32), ValueError, "one matrix shape and block size"),
    (lambda: sparse(32, 32) * ones(16), ValueError, r"against shape \(32, 32\), got \(16,\)"),
    (lambda: sparse(32, 32) / sparse(32, 32), TypeError, "must be a dense array"),
    (lambda: sparse(32, 32).map(jnp.sum), ValueError, "must be elementwise"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(call, error, message):
    check_refused(call, error, message)
