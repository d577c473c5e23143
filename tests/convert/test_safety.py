"""The conversions on layouts that have overflowed or hold garbage."""

import pytest

import jbs
from tests.support.safety import ONES, check_garbage_layout, check_overflow, check_sentinel

OPERATIONS = {
    "to_sparse": lambda x, dense: jbs.to_sparse(dense, x.layout),
    "to_dense": lambda x, dense: jbs.to_dense(x),
    "transpose": lambda x, dense: x.mT,
}


@pytest.mark.quick(name="to_dense")
@pytest.mark.parametrize("name", OPERATIONS)
def test_overflow_gives_nan_in_that_matrix_alone(name):
    check_overflow(OPERATIONS[name])


@pytest.mark.quick(name="to_sparse")
@pytest.mark.parametrize("name", OPERATIONS)
def test_garbage_in_one_matrix_tables_harms_no_other(rng, name):
    check_garbage_layout(rng, OPERATIONS[name])


INTEGER_OPERATIONS = {
    "to_sparse": lambda x: jbs.to_sparse(ONES.astype(x.dtype), x.layout),
    "to_dense": jbs.to_dense,
    "transpose": jbs.transpose,
}


@pytest.mark.quick(name="transpose")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "int32") for name in INTEGER_OPERATIONS] + [("to_dense", dtype) for dtype in ("uint8", "int4", "bool")],
)
def test_overflow_gives_a_sentinel_where_there_is_no_nan(name, dtype):
    check_sentinel(INTEGER_OPERATIONS[name], dtype)
