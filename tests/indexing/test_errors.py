"""Bad input to `gather` and `scatter` raises an error that says what to change."""

import pytest

import jbs
from tests.support.errors import FULL, INDEX, check_refused, sparse

pytestmark = pytest.mark.once
CASES = [
    (lambda: jbs.gather(sparse(32, 32), sparse(32, 32), -1), TypeError, "must hold integers"),
    (lambda: jbs.gather(sparse(48, 32), INDEX, -1), ValueError, "must broadcast"),
    (lambda: jbs.scatter(sparse(32, 32), INDEX, -1, FULL, reduce="max"), ValueError, "'sum' or 'set'"),
    (lambda: jbs.scatter(sparse(32, 32, block=32), INDEX, -1, FULL), ValueError, "must have x's layout"),
    (lambda: jbs.gather(sparse(2, 32, 32), INDEX, 1), ValueError, "axis 1 is not the same axis"),
    (lambda: jbs.scatter(sparse(32, 32), jbs.tile(INDEX, (2, 1, 1)), 1, FULL), ValueError, "count it from the end"),
    (lambda: jbs.scatter(jbs.relayout(INDEX, FULL.with_capacity(5)), INDEX, 0, FULL), ValueError, "another capacity"),
    (lambda: jbs.scatter(sparse(2, 32, 32), INDEX, -3, FULL), ValueError, "needs at least 1 batch axes"),
    (lambda: jbs.layouts.from_targets(INDEX, -1, (48, 32)), ValueError, "must match index's shape"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(call, error, message):
    check_refused(call, error, message)
