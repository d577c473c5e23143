"""Bad input to the rearranging operations raises an error that says what to change."""

import numpy as np
import pytest

import jbs
from tests.support.errors import FULL, INDEX, check_refused, sparse

pytestmark = pytest.mark.once
CASES = [
    (lambda: jbs.repeat(INDEX, np.ones(32, int), 0), TypeError, "repeats must be an int"),
    (lambda: jbs.split(INDEX, np.array(2.0)), TypeError, "parts must be an int"),
    (lambda: jbs.split(INDEX, 2, np.array([0, 1])), TypeError, "axis must be a Python int"),
    (lambda: jbs.split(sparse(32, 32), 3), ValueError, "parts must divide"),
    (lambda: jbs.split(sparse(2, 32, 32), 2, 0), ValueError, "the rows or the columns"),
    (lambda: jbs.merge(sparse(32, 32)), ValueError, "parts, M, N"),
    (lambda: jbs.tile(sparse(32, 32), 2**30), ValueError, "the result's size"),
    (lambda: jbs.relayout(sparse(32, 48), FULL), ValueError, "the result's shape"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(call, error, message):
    check_refused(call, error, message)
