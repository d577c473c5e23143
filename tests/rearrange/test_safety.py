"""The rearranging operations on layouts that have overflowed or hold garbage."""

import pytest

import jbs
from tests.support.safety import BAND, check_garbage_layout, check_overflow, check_sentinel

OPERATIONS = {
    "relayout": lambda x, dense: jbs.relayout(x, BAND.with_block(32)),
    "split": lambda x, dense: jbs.split(x, 2),
    "tile": lambda x, dense: jbs.tile(x, (2, 1)),
}


@pytest.mark.quick(name="split")
@pytest.mark.parametrize("name", OPERATIONS)
def test_overflow_gives_nan_in_that_matrix_alone(name):
    check_overflow(OPERATIONS[name])


@pytest.mark.quick(name="relayout")
@pytest.mark.parametrize("name", OPERATIONS)
def test_garbage_in_one_matrix_tables_harms_no_other(rng, name):
    check_garbage_layout(rng, OPERATIONS[name])


INTEGER_OPERATIONS = {
    "relayout": lambda x: jbs.relayout(x, BAND),
    "tile": lambda x: jbs.tile(x, (2, 1)),
}


@pytest.mark.quick(name="tile")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "int32") for name in INTEGER_OPERATIONS] + [("relayout", dtype) for dtype in ("uint8", "int4", "bool")],
)
def test_overflow_gives_a_sentinel_where_there_is_no_nan(name, dtype):
    check_sentinel(INTEGER_OPERATIONS[name], dtype)
