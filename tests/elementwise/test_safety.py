"""The elementwise operations on layouts that have overflowed or hold garbage."""

import jax.numpy as jnp
import pytest

import jbs
from tests.support.safety import BAND, check_garbage_layout, check_overflow, check_sentinel

OPERATIONS = {
    "exp": lambda x, dense: jbs.exp(x),
    "sparse + sparse": lambda x, dense: x + jbs.to_sparse(dense, BAND),
    "sparse * sparse": lambda x, dense: x * jbs.to_sparse(dense, BAND),
    "sparse * row": lambda x, dense: x * dense[:, :1],
}


@pytest.mark.quick(name="sparse * row")
@pytest.mark.parametrize("name", OPERATIONS)
def test_overflow_gives_nan_in_that_matrix_alone(name):
    check_overflow(OPERATIONS[name])


@pytest.mark.quick(name="sparse + sparse")
@pytest.mark.parametrize("name", OPERATIONS)
def test_garbage_in_one_matrix_tables_harms_no_other(rng, name):
    check_garbage_layout(rng, OPERATIONS[name])


INTEGER_OPERATIONS = {
    "map": lambda x: x.map(jnp.zeros_like),
    "sum": lambda x: x + x,
}


@pytest.mark.quick(name="sum")
@pytest.mark.parametrize(("name", "dtype"), [(name, "int32") for name in INTEGER_OPERATIONS])
def test_overflow_gives_a_sentinel_where_there_is_no_nan(name, dtype):
    check_sentinel(INTEGER_OPERATIONS[name], dtype)
