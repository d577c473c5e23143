"""The operations on logits on inputs that have gone wrong in other libraries, and past the limits of 16 and 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.marks import HUGE


def test_entropy_with_an_impossible_class():
    entropy, gradient = jax.value_and_grad(jbs.entropy_from_logits)(jnp.array([0, np.log(3), -np.inf]))
    np.testing.assert_allclose(entropy, 0.562335, atol=1e-6)
    np.testing.assert_allclose(gradient, [0.20599, -0.20599, 0], atol=1e-6)


def test_entropy_of_the_extremes_of_float16():
    entropy, gradient = jax.value_and_grad(jbs.entropy_from_logits)(jnp.array([65504, -65504], jnp.float16))
    assert entropy == 0
    np.testing.assert_array_equal(gradient, [0, 0])


@pytest.mark.large
@pytest.mark.parametrize(
    "shape",
    [
        (65_537, 131),
        *(
            pytest.param(x, marks=[pytest.mark.gpu, HUGE])
            for x in [(16_800, 128_256), (86_000, 50_257), (3, 2**30 + 5)]
        ),
    ],
    ids=str,
)
def test_logits_past_16_and_31_bits(shape):
    rows, vocabulary = shape
    if vocabulary > 131 and jax.devices()[0].memory_stats()["bytes_limit"] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")

    @jax.jit
    def last_rows(height, index):
        logits = jnp.zeros(shape, jnp.bfloat16).at[-1, -1].set(height)
        results, pullback = jax.vjp(lambda x: jbs.log_probs_and_entropy(x, index, dtype=jnp.float32), logits)
        (gradient,) = pullback((jnp.ones(rows), jnp.zeros(rows)))
        return jnp.stack(results)[:, -2:], gradient[-2:, -30:].astype(jnp.float32)

    height = round(np.log(vocabulary))
    (log_probs, entropy), gradient = last_rows(jnp.bfloat16(height), jnp.full(rows, vocabulary - 1))
    weights = np.exp([0, height])
    totals = weights + vocabulary - 1
    np.testing.assert_allclose(log_probs, np.log(weights / totals), rtol=1e-5)
    np.testing.assert_allclose(entropy, np.log(totals) - np.log(weights) * weights / totals, rtol=1e-5)
    expected = np.where(np.arange(30) == 29, vocabulary - 1, -1) / totals[:, None]
    np.testing.assert_allclose(gradient, expected, rtol=2**-8)
