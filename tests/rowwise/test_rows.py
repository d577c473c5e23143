"""Row sums and maxima, sums that broadcast, and `map_rows`."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.support.reference import Input, Pattern, assert_close, check, with_an_empty_row

SHAPES = [((2, 40, 70), 16, "float32"), ((64, 256), (32, 64), "bfloat16"), ((2, 20, 600), (16, 256), "float16")]


@pytest.mark.quick(dynamic=False, block=(32, 64))
@pytest.mark.interpret(dynamic=False, block=16)
@pytest.mark.parametrize(("shape", "block", "dtype"), SHAPES)
def test_row_sum_and_max(rng, dynamic, shape, block, dtype):
    x = with_an_empty_row(rng, shape, block, dynamic, dtype)
    check(jbs.row_sum, lambda x: x.sum(-1), x)
    check(jbs.row_max, lambda dense: jnp.where(x.pattern.entries, dense, -jnp.inf).max(-1), x)


def test_long_rows_shared_between_programs(rng):
    x = Input.random(rng, (3, 5000), Pattern.random(rng, (3, 5000), (16, 256), 1))
    check(jbs.row_sum, lambda x: x.sum(-1), x)
    check(jbs.row_max, lambda x: x.max(-1), x)
    tall = Input.random(rng, (2, 1000, 16), Pattern.random(rng, (1000, 16), (256, 16), 1))
    check(jbs.add_stored, jnp.add, tall, Input.random(rng, (16,)), out=tall.pattern)


@pytest.mark.interpret
def test_row_max_of_special_values():
    dense = np.full((5, 32), -4, np.float32)
    dense[0], dense[0, 20], dense[1, 17] = np.finfo(np.float32).min, -0.0, -1
    dense[2, 3], dense[3, [1, 30]], dense[4] = np.nan, 7, -np.inf
    x = jbs.to_sparse(dense, jbs.Layout.full((5, 32), 16))
    np.testing.assert_array_equal(jbs.row_max(x), [0, -1, np.nan, 7, -np.inf])
    gradient = jbs.to_dense(jax.grad(lambda x: jbs.row_max(x).sum())(x))
    np.testing.assert_array_equal(gradient, jax.grad(lambda x: x.max(-1).sum())(dense))


def test_sums_are_made_in_float32():
    x = jbs.from_dense(jnp.ones((16, 1024), jnp.bfloat16), 16)
    np.testing.assert_array_equal(jbs.row_sum(x).astype(np.float32), np.full(16, 1024))
    for shape in [(), (16, 1), (16, 1024)]:
        many = jbs.tile(x, (320 if shape == (16, 1024) else 1, 1, 1)) if jbs.current_backend() != "interpret" else x
        gradient = jax.vjp(jbs.add_stored, many, jnp.zeros(shape, jnp.bfloat16))[1](many)[1]
        np.testing.assert_array_equal(gradient.astype(np.float32), np.full(shape, many.blocks.size / np.prod(shape)))


@pytest.mark.quick(dynamic=True, batch=(), fn=jbs.row_sub)
@pytest.mark.quick(dynamic=False, batch=(3, 1), fn=jbs.row_add)
@pytest.mark.parametrize(("fn", "reference"), [(jbs.row_add, jnp.add), (jbs.row_sub, jnp.subtract)])
@pytest.mark.parametrize("batch", [(), (3, 1)])
def test_row_add_and_sub(rng, dynamic, fn, reference, batch):
    x = with_an_empty_row(rng, (2, 40, 70), (16, 32), dynamic)
    check(fn, lambda x, v: reference(x, v[..., None]), x, Input.random(rng, (*batch, 40)), out=x.pattern)


@pytest.mark.quick(dynamic=False, shape=(40, 1))
@pytest.mark.quick(dynamic=False, shape=(2, 1, 1))
@pytest.mark.interpret(dynamic=False, shape=(40, 70))
@pytest.mark.parametrize("shape", [(), (70,), (2, 1, 70), (40, 1), (40, 70), (3, 2, 40, 70), (2, 1, 1)])
def test_add_stored(rng, dynamic, shape):
    x = with_an_empty_row(rng, (2, 40, 70), (32, 16), dynamic)
    check(jbs.add_stored, jnp.add, x, Input.random(rng, shape), out=x.pattern)


@pytest.mark.quick(dynamic=False, dtype="float32", fn=jbs.broadcast_add)
@pytest.mark.quick(dynamic=True, dtype="bfloat16", fn=jbs.broadcast_sub)
@pytest.mark.interpret(dynamic=True, dtype="bfloat16", fn=jbs.broadcast_sub)
@pytest.mark.parametrize(("fn", "reference"), [(jbs.broadcast_add, jnp.add), (jbs.broadcast_sub, jnp.subtract)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_broadcast_add_and_sub(rng, dynamic, fn, reference, dtype):
    out = Pattern.random(rng, (2, 40, 70), (16, 32), dynamic=dynamic)
    u, v = Input.random(rng, (3, 1, 40), dtype=dtype), Input.random(rng, (2, 70), dtype=dtype)
    check(lambda u, v: fn(u, v, out.layout), lambda u, v: reference(u[..., None], v[..., None, :]), u, v, out=out)


@pytest.mark.once
def test_dtypes_follow_numpy(rng):
    pattern = Pattern.random(rng, (40, 40))
    u, v = rng.integers(0, 256, (2, 40)).astype(np.uint8)
    difference = jbs.to_dense(jbs.broadcast_sub(u, v, pattern.layout))
    np.testing.assert_array_equal(difference, np.where(pattern.entries, u[:, None] - v, np.uint8(0)), strict=True)
    x = jbs.to_sparse(jnp.ones((40, 40), jnp.bfloat16), pattern.layout)
    assert jbs.add_stored(x, 1.0).dtype == jnp.bfloat16
    with jax.numpy_dtype_promotion("standard"):
        assert jbs.row_add(x, jnp.ones(40, jnp.float32)).dtype == jnp.float32


def normalised(rows, scale):
    """Its gradients are NaN for a row of zeros."""
    return rows / jnp.linalg.norm(rows, axis=-1, keepdims=True) * jnp.broadcast_to(scale, rows.shape)


@pytest.mark.quick(rows=[[1, 4], [0]], capacity=None)
@pytest.mark.parametrize("capacity", [None, 4, 12])
@pytest.mark.parametrize("rows", [[[1, 4], [0]], [[0, 1, 2, 3, 4]] * 2], ids=["gaps", "filled"])
def test_map_rows(rng, rows, capacity):
    mask = np.zeros((2, 5, 3), bool)
    for matrix, filled in enumerate(rows):
        mask[matrix, filled, rng.integers(0, 3, len(filled))] = True
    pattern = Pattern(mask, (16, 16), (70, 40), capacity and max(capacity, len(rows[0])))
    is_empty = ~pattern.entries.any(-1, keepdims=True)
    check(
        lambda x, scale: jbs.map_rows(x, lambda rows: normalised(rows, scale)),
        lambda x, scale: normalised(jnp.where(is_empty, 1, x), scale),
        Input.random(rng, (2, 70, 40), pattern),
        Input.random(rng, (2, 1, 40)),
        out=pattern,
    )


@pytest.mark.once
def test_map_rows_of_nothing_has_a_gradient_of_zero():
    def loss(scale, mask):
        x = jbs.to_sparse(jnp.eye(32), jbs.Layout.from_mask(mask, 16, capacity=1))
        return jbs.map_rows(x, lambda rows: scale * rows / rows.std(-1, keepdims=True)).blocks.sum()

    assert jax.jit(jax.grad(loss))(1.0, jnp.zeros((2, 2), bool)) == 0


@pytest.mark.once
def test_map_rows_skips_empty_block_rows():
    x = jbs.BlockSparse(jnp.ones((2, 16, 16)), jbs.layouts.banded((2**24, 32), 16, 0, 0))
    seen = []
    y = jbs.map_rows(x, lambda rows: seen.append(rows.shape) or rows.sum(-1, keepdims=True) > rows)
    assert (seen, y.dtype, y.layout, bool(y.blocks.all())) == ([(32, 32)], bool, x.layout, True)


@pytest.mark.quick(shape=(0, 20))
@pytest.mark.parametrize("shape", [(0, 20, 20), (0, 20), (20, 0), (20, 20)])
def test_nothing_stored(rng, dynamic, shape):
    x = Input.random(rng, shape, Pattern.random(rng, shape, density=0, dynamic=dynamic))
    check(jbs.row_sum, lambda x: x.sum(-1), x)
    check(jbs.row_max, lambda x: 0 * x.sum(-1) - jnp.inf, x)
    check(lambda x: jbs.map_rows(x, jnp.cos), jnp.cos, x, out=x.pattern)
    check(jbs.add_stored, jnp.add, x, Input.random(rng, shape[-1:]), out=x.pattern)
    np.testing.assert_array_equal(jbs.block_norms(x.operand, 32), np.zeros((*shape[:-2], *np.sign(shape[-2:]))))


@pytest.mark.slow
@hypothesis.given(
    st.integers(0, 2**32 - 1),
    st.tuples(st.integers(1, 50), st.integers(1, 100)),
    st.tuples(st.sampled_from([16, 32]), st.sampled_from([16, 64])),
    st.booleans(),
)
def test_row_operations_make_up_softmax(seed, shape, block, dynamic):
    rng = np.random.default_rng(seed)
    x = Input.random(rng, shape, Pattern.random(rng, shape, block, dynamic=dynamic))

    @jax.jit
    def by_hand(x):
        shifted = jbs.row_sub(x, jbs.row_max(x))
        return jbs.to_dense(jbs.exp(jbs.row_sub(shifted, jnp.log(jbs.row_sum(jbs.exp(shifted))))))

    weights = np.where(x.pattern.entries, np.exp(x.values.astype(np.float64)), 0)
    assert_close(by_hand(x.operand), weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300))
