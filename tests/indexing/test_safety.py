"""`gather` and `scatter` on layouts that have overflowed or hold garbage."""

import pytest

import jbs
from tests.support.safety import BAND, check_garbage_layout, check_overflow, check_sentinel, columns

OPERATIONS = {
    "gather": lambda x, dense: jbs.gather(x, columns(BAND), -1),
    "scatter": lambda x, dense: jbs.scatter(x, columns(x.layout), -1, BAND),
}


@pytest.mark.quick(name="scatter")
@pytest.mark.parametrize("name", OPERATIONS)
def test_overflow_gives_nan_in_that_matrix_alone(name):
    check_overflow(OPERATIONS[name])


@pytest.mark.parametrize("name", OPERATIONS)
def test_garbage_in_one_matrix_tables_harms_no_other(rng, name):
    check_garbage_layout(rng, OPERATIONS[name])


INTEGER_OPERATIONS = {
    "gather": lambda x: jbs.gather(x, columns(BAND), -1),
    "scatter": lambda x: jbs.scatter(x, columns(x.layout), -1, BAND, reduce="set"),
    "scatter's sum": lambda x: jbs.scatter(x, columns(x.layout), -1, BAND),
}


@pytest.mark.quick(name="gather", dtype="int32")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "int32") for name in INTEGER_OPERATIONS]
    + [(name, dtype) for name in ("gather", "scatter") for dtype in ("uint8", "int4", "bool")],
)
def test_overflow_gives_a_sentinel_where_there_is_no_nan(name, dtype):
    check_sentinel(INTEGER_OPERATIONS[name], dtype)
