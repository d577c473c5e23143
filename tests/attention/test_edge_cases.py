"""Attention on inputs that have gone wrong in other libraries, and past the limits of 16 and 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.attention.checks import probe
from tests.support.marks import HUGE


def test_queries_that_see_nothing():
    layout, is_active = jbs.Layout.from_mask([[1, 1], [0, 0]], 16), jnp.arange(32)[:, None] != 3
    q, k, v = jax.random.normal(jax.random.key(0), (3, 32, 1, 16))
    attend = jax.jit(lambda q: jbs.attention(q, k, v, jbs.masks.blocks(layout) & is_active, return_lse=True))
    (out, lse), pullback = jax.vjp(attend, q)
    is_empty = (np.arange(32) >= 16) | (np.arange(32) == 3)
    for array in map(np.asarray, (out, *pullback((jnp.ones_like(out), jnp.ones_like(lse))))):
        assert np.isfinite(array).all()
        np.testing.assert_array_equal((array == 0).all((1, 2)), is_empty)
    np.testing.assert_array_equal(lse[:, 0] == -np.inf, is_empty)


@pytest.mark.quick(length=1)
@pytest.mark.parametrize("length", [1, 137, 192, pytest.param(1025, marks=pytest.mark.large)])
def test_lengths_that_fill_no_tile(length):
    np.testing.assert_allclose(probe(length), (length - 1) / 2, rtol=1e-6)
    np.testing.assert_allclose(probe(length, is_causal=True), np.arange(length) / 2, rtol=1e-6)


@pytest.mark.quick(size=80)
@pytest.mark.parametrize("size", [8, 80, 96])
def test_head_sizes_that_are_no_power_of_two(size):
    k = jnp.zeros((2, 1, size)).at[0, 0, -1].set(np.log(3) * size**0.5)
    v = jnp.zeros((2, 1, size)).at[0].set(1)
    np.testing.assert_allclose(jbs.attention(jnp.ones((1, 1, size)), k, v), 0.75, rtol=1e-6)


def test_a_document_that_ends_inside_a_tile():
    means = probe(128, mask=jbs.masks.segments(np.repeat([0, 1], [50, 78])), is_causal=True)
    np.testing.assert_allclose(means[[49, 50, 127]], [24.5, 50, 88.5], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("shape", [(65_537, 2, 1, 1), (1, 2, 65_537, 1)], ids=["batches", "heads"])
def test_attention_over_more_than_65535(shape):
    v = jnp.arange(2 * 65_537, dtype=jnp.float32).reshape(shape) % 1021
    out, pullback = jax.vjp(lambda v: jbs.attention(0 * v, 0 * v, v, is_causal=True), v)
    np.testing.assert_allclose(out[:, 1], v.mean(1), rtol=1e-6)
    np.testing.assert_allclose(pullback(jnp.ones(shape))[0][:, 0], 1.5, rtol=1e-6)


@HUGE
@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 127], ids=["tma", "pointers"])
def test_attention_over_more_than_2_to_the_31_elements(size):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    shape = (2**20 + 2**14, 16, size)

    @jax.jit
    def last_tokens(value):
        x = jnp.zeros(shape, jnp.bfloat16).at[-1].set(value)
        out, pullback = jax.vjp(lambda v: jbs.attention(x, x, v, jbs.masks.window(1), scale=1e-9), x)
        return out[-2:, -1, -1], pullback(x)[0][-3:, -1, -1]

    out, dv = last_tokens(jnp.bfloat16(4))
    np.testing.assert_array_equal(out, [0, 2])
    np.testing.assert_array_equal(dv, [0, 2, 2])
