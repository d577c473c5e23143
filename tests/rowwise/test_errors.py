"""Bad input to softmax and the other row operations raises an error that says what to change."""

import numpy as np
import pytest

import jbs
from tests.support.errors import FULL, INDEX, check_refused, ones, sparse

pytestmark = pytest.mark.once
CASES = [
    (lambda: jbs.row_sum(INDEX), TypeError, "int32"),
    (lambda: jbs.row_add(sparse(32, 32), ones(31)), ValueError, "a value for each row"),
    (lambda: jbs.add_stored(sparse(32, 32), ones(2, 32)), ValueError, "must broadcast"),
    (lambda: jbs.broadcast_add(ones(32), ones(16), FULL), ValueError, "a value for each column"),
    (lambda: jbs.map_rows(sparse(32, 32), lambda rows: rows[:, :1]), ValueError, "must keep the shape"),
    (lambda: jbs.softmax(sparse(16, 16, dtype=np.int32)), TypeError, "x must be float64, float32"),
    (lambda: jbs.softmax(sparse(16, 16), where=ones(16, 16)), TypeError, "where must be boolean"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(call, error, message):
    check_refused(call, error, message)
