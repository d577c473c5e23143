"""Bad input to `ragged_dot` raises an error that says what to change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs

pytestmark = pytest.mark.once


@pytest.mark.parametrize("convert", [list, np.array, jnp.array])
@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn], ids=["closed over", "eager"])
def test_bad_concrete_sizes_raise(convert, transform):
    for sizes, message in (
        ([3, -1], "not be negative, but holds -1"),
        ([5, 4], "at most the 8 rows"),
        ([9, 0], "at most"),
    ):
        given = convert(sizes)
        with pytest.raises(ValueError, match=message):
            transform(lambda x, given=given: jbs.ragged_dot(x, jnp.ones((2, 4, 4)), given))(jnp.ones((8, 4)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((8, 5), np.float32)}, ValueError, "with one K"),
        ({"x": np.ones((8, 4), np.float16)}, TypeError, "one dtype"),
        ({"x": np.ones((8, 4), np.int32)}, TypeError, "x must be float32"),
        ({"w": np.ones((4, 4), np.float32)}, ValueError, "w must have at least 3 axes"),
        ({"group_sizes": [1, 2, 3]}, ValueError, r"group_sizes must be \[..., 2\]"),
        ({"group_sizes": [1.0, 2.0]}, TypeError, "must be integers"),
        ({"group_sizes": np.array([2**32 + 1, 0])}, ValueError, "at most the 8 rows"),
        ({"group_sizes": np.ones((3, 2), int), "x": np.ones((2, 8, 4), np.float32)}, ValueError, "must broadcast"),
        ({"preferred_element_type": jnp.int32}, TypeError, "preferred_element_type"),
    ],
)
def test_errors(change, error, message):
    good = {"x": np.ones((8, 4), np.float32), "w": np.ones((2, 4, 4), np.float32), "group_sizes": [4, 4]}
    with pytest.raises(error, match=message):
        jbs.ragged_dot(**good | change)
