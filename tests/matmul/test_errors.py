"""Bad input to `matmul` raises an error that says what to change."""

import numpy as np
import pytest

import jbs
from tests.support.errors import FULL, check_refused, ones, sparse

pytestmark = pytest.mark.once
CASES = [
    (lambda: sparse(32, 32) @ ones(16, 32), ValueError, r"a is \(32, 32\) and b is \(16, 32\)"),
    (lambda: sparse(32, 32) @ ones(32, 32, dtype=np.float16), TypeError, "float32 and float16; use astype"),
    (lambda: sparse(32, 32, dtype="int4") @ ones(32, 32), TypeError, "a must hold.* at least 8 bits"),
    (lambda: sparse(32, 32) @ sparse(32, 32, block=32), ValueError, "a's columns and b's rows.*16 and 32"),
    (lambda: sparse(2, 32, 32) @ ones(3, 32, 32), ValueError, r"a has \(2,\), b has \(3,\)"),
    (lambda: sparse(32, 32) @ 2.0, ValueError, "b must have at least 1"),
    (
        lambda: jbs.matmul(sparse(32, 32, block=32), ones(32, 32), out_layout=FULL),
        ValueError,
        "a's rows and out_layout",
    ),
    (lambda: jbs.matmul(ones(32, 32), sparse(32, 32, block=32), out_layout=FULL), ValueError, "b's columns and out_"),
    (lambda: jbs.matmul(ones(32, 8), ones(8, 16), out_layout=FULL), ValueError, r"\(32, 16\), got \(32, 32\)"),
    (lambda: jbs.matmul(ones(32, 8), ones(8), out_layout=FULL), ValueError, "is a vector"),
    (lambda: jbs.matmul(sparse(32, 32), ones(32, 8), precision="best"), ValueError, "precision must be"),
    (lambda: jbs.matmul(sparse(32, 32), ones(32, 8), preferred_element_type=int), TypeError, "preferred_element_type"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(call, error, message):
    check_refused(call, error, message)
