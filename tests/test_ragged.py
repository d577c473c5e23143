"""`ragged_dot` against a product with every matrix, masked by group."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import Input, assert_close, check
from test_transforms import equations

import jbs


def dense_ragged_dot(x, w, sizes):
    ends = np.cumsum(sizes, -1, dtype=np.int64)[..., None]
    rows = np.arange(x.shape[-2])
    is_member = (ends - np.asarray(sizes)[..., None] <= rows) & (rows < ends)
    return jnp.where(is_member[..., None], x[..., None, :, :] @ w, 0).sum(-3)


def check_ragged(rng, sizes, shape, batches=((), ()), dtype="float32", meant=None, **options):
    """The sizes are traced. `shape` is `(M, K, N)`, and `meant` the sizes that bad ones stand for."""
    sizes, (m, k, n) = np.asarray(sizes, np.int32), shape
    x = Input.random(rng, (*batches[0], m, k), dtype=dtype)
    w = Input.random(rng, (*batches[1], sizes.shape[-1], k, n), dtype=dtype)
    check(
        lambda x, w: jbs.ragged_dot(x, w, jax.lax.optimization_barrier(jnp.asarray(sizes))),
        lambda x, w: dense_ragged_dot(x, w, sizes if meant is None else meant),
        x,
        w,
        **options,
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_groups_of_every_kind(rng, architecture, dtype):
    check_ragged(rng, [0, 1, 130, 0, 64, 17, 0], (230, 72, 40), dtype=dtype)


@pytest.mark.parametrize("sizes", [[0, 0, 0], [70, 0, 0], [0, 0, 70], [1, 1, 1], [32, 32, 6], [70]], ids=str)
def test_empty_and_whole_groups(rng, sizes):
    check_ragged(rng, sizes, (70, 19, 21))


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_several_bands_of_tiles(rng, architecture, dtype):
    check_ragged(rng, [1300, 5, 200], (1600, 264, 520), dtype=dtype)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (5, 0, 3, 4), (5, 2, 0, 4), (5, 2, 3, 0)], ids=str)
def test_empty_axes(rng, shape):
    m, groups, k, n = shape
    check_ragged(rng, np.full(groups, m // 2), (m, k, n))


@given(st.data())
def test_any_sizes_and_batches(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    shape, groups = [data.draw(st.integers(1, 50)) for _ in range(3)], data.draw(st.integers(1, 9))
    batches = [data.draw(st.sampled_from([(), (2,), (3, 1), (3, 2)])) for _ in range(3)]
    sizes = rng.multinomial(shape[0], rng.dirichlet(np.full(groups + 1, 0.5)), batches[2])[..., :-1]
    check_ragged(rng, sizes, shape, batches)


def test_an_empty_batch_gives_the_weights_no_gradient(rng):
    check_ragged(rng, [2, 3], (5, 4, 3), ((0,), ()))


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


@pytest.mark.once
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


@pytest.mark.once
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((8, 5), np.float32)}, ValueError, "with one K"),
        ({"x": np.ones((8, 4), np.float16)}, TypeError, "one dtype"),
        ({"x": np.ones((8, 4), np.int32)}, TypeError, "x must be float32"),
        ({"w": np.ones((4, 4), np.float32)}, ValueError, "w must have at least 3 axes"),
        ({"group_sizes": [1, 2, 3]}, ValueError, r"group_sizes must be \[..., 2\]"),
        ({"group_sizes": [1.0, 2.0]}, TypeError, "must hold integers"),
        ({"group_sizes": np.array([2**32 + 1, 0])}, ValueError, "at most the 8 rows"),
        ({"group_sizes": np.ones((3, 2), int), "x": np.ones((2, 8, 4), np.float32)}, ValueError, "must broadcast"),
        ({"preferred_element_type": jnp.int32}, TypeError, "preferred_element_type"),
    ],
)
def test_errors(change, error, message):
    good = {"x": np.ones((8, 4), np.float32), "w": np.ones((2, 4, 4), np.float32), "group_sizes": [4, 4]}
    with pytest.raises(error, match=message):
        jbs.ragged_dot(**good | change)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
def test_sizes_of_any_integer_dtype(dtype):
    product = jax.jit(jbs.ragged_dot)(jnp.ones((300, 1)), jnp.ones((3, 1, 1)), jnp.full(3, 90, dtype))
    np.testing.assert_array_equal(product[:, 0], np.arange(300) < 270)
