"""`to_sparse`, `to_dense`, `from_dense` and `transpose`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbs
from tests.support.reference import Input, Pattern, check


def check_copies(rng, shape, block, dynamic, dtype="float32", layout_batch=None):
    layout_batch = shape[:-2] if layout_batch is None else layout_batch
    pattern = Pattern.random(rng, layout_batch + shape[-2:], block, dynamic=dynamic)
    dense, sparse = Input.random(rng, shape, None, dtype), Input.random(rng, shape, pattern, dtype)
    layout = pattern.layout
    check(lambda x: jbs.to_sparse(x, layout), lambda x: x, dense, out=pattern, tolerance=0)
    check(jbs.to_dense, lambda x: x, sparse, tolerance=0)
    check(jbs.transpose, lambda x: x.mT, sparse, out=pattern.T, tolerance=0)


@pytest.mark.quick(dynamic=True, block=(32, 64))
@pytest.mark.parametrize("block", [16, (32, 64), (256, 16), 128], ids=str)
def test_copies_are_exact(rng, block, dynamic):
    check_copies(rng, (2, 300, 140), block, dynamic, "bfloat16" if dynamic else "float32")


@pytest.mark.quick(dynamic=False)
@pytest.mark.interpret(dynamic=True)
def test_a_layout_shared_by_the_batch(rng, dynamic):
    check_copies(rng, (2, 3, 32, 48), 16, dynamic, layout_batch=(2, 1))


@pytest.mark.quick(dynamic=False, shape=(20, 0))
@pytest.mark.parametrize("shape", [(0, 20), (20, 0), (0, 20, 20)], ids=str)
def test_nothing_to_copy(rng, shape, dynamic):
    check_copies(rng, shape, 16, dynamic)


@pytest.mark.quick(dynamic=False, dtype="bfloat16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_dense_matrix_under_many_layouts(rng, dynamic, dtype):
    pattern = Pattern.random(rng, (3, 2, 40, 24), dynamic=dynamic)
    layout, dense = pattern.layout, Input.random(rng, (2, 40, 24), None, dtype)
    check(lambda x: jbs.to_sparse(x, layout), lambda x: jnp.broadcast_to(x, (3, 2, 40, 24)), dense, out=pattern)


@pytest.mark.quick(dynamic=False)
@pytest.mark.parametrize("density", [0, 0.5])
def test_the_fill_value_has_a_gradient(rng, dynamic, density):
    pattern = Pattern.random(rng, (2, 40, 24), density=density, dynamic=dynamic)
    x, fill = Input.random(rng, (2, 40, 24), pattern), Input.random(rng, ())
    check(jbs.to_dense, lambda x, fill: jnp.where(pattern.entries, x, fill), x, fill)


@pytest.mark.quick(dtype="int32")
@pytest.mark.interpret(dtype="uint8")
@pytest.mark.interpret(dtype="int64")
@pytest.mark.parametrize(
    "dtype", ["bool", "int4", "uint8", "int16", "int32", "float8_e5m2", "complex64", "float64", "int64"]
)
def test_any_dtype_moves(rng, dtype):
    pattern = Pattern.random(rng, (40, 24), dynamic=True)
    dense = rng.integers(0, 7, (40, 24))
    dense = (dense * {"complex64": 1 - 2j, "float64": np.pi, "int64": 2**53 + 1}.get(dtype, 1)).astype(jnp.dtype(dtype))
    with jax.enable_x64(dtype in ("float64", "int64")):
        x = jbs.to_sparse(dense, pattern.layout)
        back = jbs.to_dense(x.mT, 1)
    assert x.dtype == back.dtype == dense.dtype
    np.testing.assert_array_equal(np.asarray(x.blocks), pattern.pack(dense, pattern.capacity, 0))
    np.testing.assert_array_equal(np.asarray(back).T, np.where(pattern.entries, dense, np.ones_like(dense)))


def test_special_values_keep_their_bits(dynamic):
    dense = np.resize(np.array([-0.0, np.inf, -np.inf, np.nan, 1e-42], np.float32), (16, 32))
    back = jbs.to_dense(jbs.from_dense(dense, 16, capacity=3 if dynamic else None).mT.mT)
    np.testing.assert_array_equal(np.asarray(back).view(np.uint32), dense.view(np.uint32))


def test_from_dense_keeps_blocks_with_anything_but_zero():
    dense = np.zeros((2, 40, 40), np.float32)
    dense[0, 0, 39], dense[0, 39, 0], dense[1, 20, 20], dense[1, 0, 0] = np.nan, -1, 1e-42, -0.0
    expected = [[[0, 0, 1], [0, 0, 0], [1, 0, 0]], [[0, 0, 0], [0, 1, 0], [0, 0, 0]]]
    closed_over = jax.jit(lambda: jbs.from_dense(dense, 16))()
    traced = jax.jit(lambda x: jbs.from_dense(x, 16, capacity=4))(dense)
    for x, is_static in ((jbs.from_dense(dense, 16), True), (closed_over, True), (traced, False)):
        assert x.layout.is_static == is_static
        np.testing.assert_array_equal(x.layout.to_mask(), expected)
        np.testing.assert_array_equal(jbs.to_dense(x), dense)


def test_from_dense_has_a_gradient(rng):
    pattern = Pattern.random(rng, (40, 40))
    dense = Input(Input.random(rng, (40, 40)).values * pattern.entries)
    check(lambda x: jbs.from_dense(x, 16, capacity=9), lambda x: x, dense, out=pattern)


@pytest.mark.slow
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 90), st.integers(1, 90)),
    block=st.tuples(*[st.sampled_from([16, 32, 64])] * 2),
    dynamic=st.booleans(),
    seed=st.integers(0, 99),
)
def test_random_round_trips(shape, block, dynamic, seed):
    rng = np.random.default_rng(seed)
    pattern = Pattern.random(rng, shape, block, dynamic=dynamic)
    layout = pattern.layout
    check(
        lambda x: jbs.to_dense(jbs.to_sparse(x, layout).mT),
        lambda x: (x * pattern.entries).mT,
        Input.random(rng, shape),
    )


def test_a_fill_value_beyond_int32():
    x = jbs.to_sparse(np.zeros((16, 32), np.uint32), jbs.Layout.from_mask([[1, 0]], 16))
    assert np.asarray(jbs.to_dense(x, 2**32 - 1))[0, 15:17].tolist() == [0, 2**32 - 1]


@pytest.mark.parametrize(
    "form", [lambda value: value, np.float32, np.array, jnp.array], ids=["python", "scalar", "numpy", "jax"]
)
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_concrete_fill_value_must_fit_an_integer_matrix(form, transform):
    x = jbs.to_sparse(np.zeros((16, 32), np.uint8), jbs.Layout.from_mask([[1, 0]], 16))

    def filled(fill):
        return transform(lambda x: jbs.to_dense(x, fill))(x)

    assert np.asarray(filled(form(255.0)))[0, 15:17].tolist() == [0, 255]
    for value in (-np.inf, np.nan, 0.5, -1, 256, 1e30):
        with pytest.raises(ValueError, match="fill_value must fit x's dtype uint8"):
            filled(form(value))


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("dtype", [bool, np.int8, np.int16])
def test_more_blocks_than_int16_counts(dtype):
    numbers = np.arange(182 * 182, dtype=np.float32)
    dense = np.kron(numbers.reshape(182, 182), np.ones((16, 16), np.float32))
    mask = np.ones((182, 182), dtype)
    traced = jax.jit(lambda mask: jbs.Layout.from_mask(mask, 16, capacity=182 * 182))(mask)
    for layout in (jbs.Layout.from_mask(mask, 16), traced):
        x = jbs.to_sparse(dense, layout)
        assert (np.asarray(x.blocks) == numbers[:, None, None]).all()
        assert (np.asarray(jbs.to_dense(x)) == dense).all()
