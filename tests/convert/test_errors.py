"""Bad input to the conversions raises an error that says what to change."""

import jax
import numpy as np
import pytest

import jbs
from tests.support.errors import FULL, batched, check_refused, ones, sparse

pytestmark = pytest.mark.once
CASES = [
    (lambda: jax.jit(lambda x: jbs.from_dense(x, 16))(ones(16, 16)), TypeError, "dense is traced.*capacity=n"),
    (lambda: jbs.to_dense(ones(16, 16)), TypeError, "x must be a BlockSparse"),
    (lambda: jbs.to_dense(sparse(16, 16), ones(16)), ValueError, "fill_value must be a scalar"),
    (lambda: jbs.to_dense(sparse(16, 16, dtype=np.int32), -np.inf), ValueError, "must fit x's dtype int32"),
    (lambda: jbs.to_sparse(ones(32, 16), FULL), ValueError, r"\(32, 32\), got shape \(32, 16\)"),
    (lambda: jbs.to_sparse(sparse(32, 32), FULL), TypeError, "dense must be a dense array, got BlockSparse"),
    (lambda: jbs.to_sparse(ones(3, 16, 32), batched().layout), ValueError, r"dense has \(3,\), layout has \(2,\)"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(call, error, message):
    check_refused(call, error, message)
