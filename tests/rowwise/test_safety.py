"""Softmax and the other row operations on layouts that have overflowed or hold garbage."""

import pytest

import jbs
from tests.support.safety import ONES, check_garbage_layout, check_overflow, check_sentinel

OPERATIONS = {
    "softmax": lambda x, dense: jbs.softmax(x, where=jbs.masks.causal()),
    "row_sum": lambda x, dense: jbs.row_sum(x),
    "row_max": lambda x, dense: jbs.row_max(x),
    "row_add": lambda x, dense: jbs.row_add(x, dense[:, 0]),
}


@pytest.mark.quick(name="row_add")
@pytest.mark.interpret(name="softmax")
@pytest.mark.parametrize("name", OPERATIONS)
def test_overflow_gives_nan_in_that_matrix_alone(name):
    check_overflow(OPERATIONS[name])


@pytest.mark.quick(name="row_add")
@pytest.mark.parametrize("name", OPERATIONS)
def test_garbage_in_one_matrix_tables_harms_no_other(rng, name):
    check_garbage_layout(rng, OPERATIONS[name])


INTEGER_OPERATIONS = {
    "add_stored": lambda x: jbs.add_stored(x, ONES.astype(x.dtype)),
}


@pytest.mark.parametrize(("name", "dtype"), [(name, "int32") for name in INTEGER_OPERATIONS])
def test_overflow_gives_a_sentinel_where_there_is_no_nan(name, dtype):
    check_sentinel(INTEGER_OPERATIONS[name], dtype)
