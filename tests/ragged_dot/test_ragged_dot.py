"""`ragged_dot` in values and gradients, and under transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbs
from tests.ragged_dot.checks import check_ragged
from tests.ragged_dot.reference import dense_ragged_dot
from tests.support.jaxprs import equations
from tests.support.reference import Input, assert_close, check


@pytest.mark.quick(architecture=90, dtype="bfloat16")
@pytest.mark.interpret(architecture=90, dtype="bfloat16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_groups_of_every_kind(rng, architecture, dtype):
    check_ragged(rng, [0, 1, 130, 0, 64, 17, 0], (230, 72, 40), dtype=dtype)


@pytest.mark.quick(sizes=[70])
@pytest.mark.interpret(sizes=[70])
@pytest.mark.parametrize("sizes", [[0, 0, 0], [70, 0, 0], [0, 0, 70], [1, 1, 1], [32, 32, 6], [70]], ids=str)
def test_empty_and_whole_groups(rng, sizes):
    check_ragged(rng, sizes, (70, 19, 21))


@pytest.mark.quick(architecture=90, dtype="bfloat16")
@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_several_l2_swizzle_groups(rng, architecture, dtype):
    check_ragged(rng, [1300, 5, 200], (1600, 264, 520), dtype=dtype)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (5, 0, 3, 4), (5, 2, 0, 4), (5, 2, 3, 0)], ids=str)
def test_empty_axes(rng, shape):
    m, groups, k, n = shape
    check_ragged(rng, np.full(groups, m // 2), (m, k, n))


@pytest.mark.slow
@given(st.data())
def test_any_sizes_and_batches(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    shape, groups = [data.draw(st.integers(1, 50)) for _ in range(3)], data.draw(st.integers(1, 9))
    batches = [data.draw(st.sampled_from([(), (2,), (3, 1), (3, 2)])) for _ in range(3)]
    sizes = rng.multinomial(shape[0], rng.dirichlet(np.full(groups + 1, 0.5)), batches[2])[..., :-1]
    check_ragged(rng, sizes, shape, batches)


def test_an_empty_batch_gives_the_weights_no_gradient(rng):
    check_ragged(rng, [2, 3], (5, 4, 3), ((0,), ()))


@pytest.mark.quick(meant=[30, 10, 0, 0])
@pytest.mark.parametrize(
    ("sizes", "meant"),
    [
        ([-5, 10, -(2**31), 7], [0, 10, 0, 7]),
        ([30, 30, 30, 30], [30, 10, 0, 0]),
        ([3, 2**31 - 1, 2**31 - 1, 5], [3, 37, 0, 0]),
    ],
    ids=str,
)
def test_bad_traced_sizes_are_clipped(rng, sizes, meant):
    check_ragged(rng, sizes, (40, 16, 16), meant=meant)


@pytest.mark.slow
@pytest.mark.large
def test_a_running_sum_past_32_bits():
    count = 70_000
    product = jax.jit(jbs.ragged_dot)(
        jnp.ones((count, 1)), 1 + jnp.arange(count, dtype=jnp.float32).reshape(-1, 1, 1), jnp.full(count, count)
    )
    np.testing.assert_array_equal(product, 1)


def test_nan_stays_in_its_group(rng):
    x, w, sizes = rng.normal(size=(40, 16)), rng.normal(size=(4, 16, 16)), np.array([5, 9, 0, 20])
    is_bad = (np.arange(40) >= 34) | ((np.arange(40) >= 5) & (np.arange(40) < 14))
    clean, pullback = jax.vjp(lambda x, w: jbs.ragged_dot(x, w, sizes), jnp.float32(x), jnp.float32(w))
    expected = pullback(jnp.float32(x))
    x[is_bad], w[1:3] = np.nan, np.nan
    result, pullback = jax.vjp(lambda x, w: jbs.ragged_dot(x, w, sizes), jnp.float32(x), jnp.float32(w))
    of_x, of_w = map(np.asarray, pullback(jnp.float32(x)))
    kept = ~is_bad | (np.arange(40) >= 34)
    np.testing.assert_array_equal(result[kept], clean[kept])
    np.testing.assert_array_equal(of_x[kept], expected[0][kept])
    np.testing.assert_array_equal(of_w[[0, 2, 3]], np.asarray(expected[1])[[0, 2, 3]])


def test_a_wider_result(rng):
    x, w = Input.random(rng, (20, 32), dtype="bfloat16"), Input.random(rng, (2, 32, 8), dtype="bfloat16")
    result = jbs.ragged_dot(x.values, w.values, [7, 13], preferred_element_type=jnp.float32)
    assert_close(
        result,
        np.concatenate(
            [
                x.values[:7].astype(float) @ w.values[0].astype(float),
                x.values[7:].astype(float) @ w.values[1].astype(float),
            ]
        ),
    )


@pytest.mark.quick(axes=(0, 0, 0))
@pytest.mark.parametrize("axes", [(0, None, 0), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str)
def test_vmap(rng, axes):
    sizes = np.array([[3, 9], [12, 0], [4, 4]]) if axes[2] == 0 else np.array([3, 9])
    x, w = (
        Input.random(rng, (3,) * (axis == 0) + shape) for axis, shape in zip(axes, [(12, 5), (2, 5, 7)], strict=False)
    )
    check(lambda x, w: jax.vmap(jbs.ragged_dot, axes)(x, w, sizes), lambda x, w: dense_ragged_dot(x, w, sizes), x, w)


@pytest.mark.once
def test_shared_weights_get_no_gradient_for_each_example():
    def loss(w, x, sizes):
        return jax.vmap(jbs.ragged_dot, (0, None, 0))(x, w, sizes).sum()

    jaxpr = jax.make_jaxpr(jax.grad(loss))(jnp.ones((4, 32, 32)), jnp.ones((50, 2, 32)), jnp.zeros((50, 4), int))
    assert max(x.aval.size for step in equations(jaxpr.jaxpr) for x in step.outvars) == 4 * 32 * 32


@pytest.mark.thorough
def test_second_derivatives_under_checkpoint(rng):
    sizes = np.array([[4, 0, 7], [1, 5, 2]])

    def gradient_of(product):
        def gradient(x, w):
            of_x, of_w = jax.grad(jax.checkpoint(lambda *xw: jnp.sin(product(*xw, sizes)).sum()), (0, 1))(x, w)
            return jnp.concatenate([of_x.ravel(), of_w.ravel()])

        return gradient

    check(
        *map(gradient_of, (jbs.ragged_dot, dense_ragged_dot)), Input.random(rng, (12, 5)), Input.random(rng, (3, 5, 6))
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
def test_sizes_of_any_integer_dtype(dtype):
    product = jax.jit(jbs.ragged_dot)(jnp.ones((300, 1)), jnp.ones((3, 1, 1)), jnp.full(3, 90, dtype))
    np.testing.assert_array_equal(product[:, 0], np.arange(300) < 270)
