"""`ragged_dot` on inputs that have gone wrong in other libraries, and past the limits of 16 and 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.marks import HUGE


def test_ragged_dot_with_empty_groups_and_nan_in_the_rows_of_none():
    x, w = jnp.ones((24, 64)).at[16:].set(jnp.nan), jnp.ones((4, 64, 43))
    out, pullback = jax.vjp(lambda x, w: jbs.ragged_dot(x, w, jnp.array([8, 0, 8, 0])), x, w)
    dx, dw = pullback(jnp.ones_like(out))
    is_used = np.arange(24)[:, None] < 16
    np.testing.assert_array_equal(out, is_used * np.full((24, 43), 64))
    np.testing.assert_array_equal(dx, is_used * np.full((24, 64), 43))
    np.testing.assert_array_equal(dw, np.array([8, 0, 8, 0])[:, None, None] * np.ones((64, 43)))


@pytest.mark.slow
@pytest.mark.large
def test_ragged_dot_of_65537_batches_or_groups():
    values = jnp.arange(65537.0)[:, None, None]
    np.testing.assert_array_equal(jbs.ragged_dot(values, jnp.ones((1, 1, 1)), [1]), values)
    out, pullback = jax.vjp(lambda w: jbs.ragged_dot(jnp.ones((65537, 1)), w, np.ones(65537, int)), values)
    np.testing.assert_array_equal(out, values[:, 0])
    np.testing.assert_array_equal(pullback(out)[0], values)


@HUGE
@pytest.mark.gpu
@pytest.mark.parametrize("width", [1024, 1023], ids=["tma", "pointers"])
def test_ragged_dot_of_more_than_2_to_the_31_elements(width):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    rows = 2**21 + 2**13

    @jax.jit
    def last_entries(value):
        x, w = jnp.zeros((rows, width), jnp.bfloat16).at[-1].set(value), jnp.ones((64, width, width), jnp.bfloat16)
        out, pullback = jax.vjp(lambda x, w: jbs.ragged_dot(x, w, np.full(64, rows // 64)), x, w)
        dx, dw = pullback(x)
        return out[-2:, -1], dx[-2:, -1], dw[-2:, -1, -1]

    np.testing.assert_allclose(
        np.float32(last_entries(jnp.bfloat16(2))), [[0, 2 * width], [0, 2 * width], [0, 4]], 1e-2
    )


@pytest.mark.slow
def test_a_float32_result_that_is_split_along_a_long_k(rng):
    """The sums are of small integers, so they are exact however they are split."""
    x, w = rng.integers(-2, 3, (40, 12_500)), rng.integers(-2, 3, (2, 12_500, 24))
    result = jbs.ragged_dot(jnp.bfloat16(x), jnp.bfloat16(w), [17, 20], preferred_element_type=jnp.float32)
    np.testing.assert_array_equal(result, np.concatenate([x[:17] @ w[0], x[17:37] @ w[1], np.zeros((3, 24))]))
