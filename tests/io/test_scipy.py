"""from_scipy and to_scipy, against dense NumPy arrays and blocks packed by plain loops."""

import io
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import jbs
from jbs.io import host
from tests.support.reference import Pattern

pytestmark = pytest.mark.once

FORMATS = [
    f"{name}_{kind}" for name in ("coo", "csr", "csc", "bsr", "dia", "lil", "dok") for kind in ("array", "matrix")
]
BLOCKS = st.tuples(st.sampled_from([16, 32]), st.sampled_from([16, 64]))
SHAPES = st.tuples(st.lists(st.integers(0, 3), max_size=2), st.integers(0, 70), st.integers(0, 70))


def assert_stores(x, dense, block=(16, 16)):
    """Requires exactly the blocks of `dense` that are not all zero, with zeros in the padding."""
    mask = np.zeros((*dense.shape[:-2], -(-dense.shape[-2] // block[0]), -(-dense.shape[-1] // block[1])), bool)
    for *matrix, i, j in np.argwhere(dense):
        mask[(*matrix, i // block[0], j // block[1])] = True
    pattern = Pattern(mask, block, dense.shape[-2:])
    assert x.layout == pattern.layout
    np.testing.assert_array_equal(x.blocks, pattern.pack(dense, x.layout.capacity, 0), strict=True)


def one_entry(value, dtype=None):
    return sp.coo_array((np.array([value], dtype), ([17], [3])), shape=(20, 20))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(50, 70), (1, 1), (0, 5), (5, 0), (0, 0)], ids=str)
def test_every_format(rng, name, shape):
    dense = (rng.normal(size=shape) * (rng.random(shape) < 0.004)).astype(np.float32)
    dense[-1:, -1:] = 2
    assert_stores(jbs.from_scipy(getattr(sp, name)(dense), (16, 32)), dense, (16, 32))


@given(SHAPES, BLOCKS, st.integers(0, 12), st.integers(0, 99))
def test_unsorted_and_repeated_entries(shape, block, count, seed):
    rng, shape = np.random.default_rng(seed), (*shape[0], *shape[1:])
    count *= 0 not in shape
    picks = rng.integers(0, max(count, 1), 2 * count)
    index = tuple(rng.integers(0, max(size, 1), count)[picks] for size in shape)
    values, dense = rng.integers(-2, 3, 2 * count).astype(np.float32), np.zeros(shape, np.float32)
    np.add.at(dense, index, values)
    x = jbs.from_scipy(sp.coo_array((values, index), shape=shape), block)
    assert_stores(x, dense, block)
    assert_stores(jbs.from_scipy(dense, block), dense, block)
    assert jbs.to_scipy(x).nnz == np.count_nonzero(dense)


@pytest.mark.parametrize("name", ["csr", "csc", "bsr", "coo"])
def test_the_callers_matrix_is_left_alone(name):
    data, indices, starts = np.array([1, 2, 0, 4], np.float32), np.array([1, 0, 0, 1]), np.array([0, 4, 4])
    if name == "coo":
        matrix = sp.coo_array((data, (np.zeros(4, int), indices)), shape=(2, 2))
    else:
        data = data.reshape(4, 1, 1) if name == "bsr" else data
        matrix = getattr(sp, f"{name}_array")((data, indices, starts), shape=(2, 2))
    names = ("data", "coords") if name == "coo" else ("data", "indices", "indptr")
    before = pickle.dumps([getattr(matrix, name) for name in names])
    expected = np.array([[2, 5], [0, 0]], np.float32)
    assert_stores(jbs.from_scipy(matrix, 16), expected.T if name == "csc" else expected)
    assert pickle.dumps([getattr(matrix, name) for name in names]) == before


def test_repeats_are_summed_in_the_matrixs_dtype():
    def total(values):
        matrix = sp.coo_array((values, ([0, 0], [0, 0])))
        matrix.has_canonical_format = True  # as after an edit of its coordinates
        return jbs.from_scipy(matrix, 16).blocks[0, 0, 0]

    assert total([2**40, 1 - 2**40]) == 1
    assert total([1 + 2.0**-30, -1.0]) == 2.0**-30
    assert total([True, True]).item() is True
    with pytest.raises(ValueError, match="does not fit float32"):
        total([3e38, 3e38])


def test_zeros_store_no_block_and_nan_does():
    matrix = sp.coo_array(([0.0, 1, -1, np.nan, 1e-300], ([0, 16, 16, 32, 48], [0, 0, 0, 0, 0])))
    assert jbs.from_scipy(matrix, 16).layout.to_mask()[:, 0].tolist() == [False, False, True, True]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64", "float32", "float64", "complex128"])
def test_dtype_follows_jax(dtype, x64):
    matrix = one_entry(7 / 3, dtype)
    with jax.enable_x64(x64):
        x, expected = jbs.from_scipy(matrix, 16), np.asarray(jnp.asarray(matrix.toarray()))
        assert_stores(x, expected)
        np.testing.assert_array_equal(jbs.to_scipy(x).toarray(), expected, strict=True)


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, np.uint64(2**32), 1e39, -1e300, 1e39j, complex(np.inf, 1e39)])
def test_a_value_that_does_not_fit(value):
    with pytest.raises(ValueError, match=r"at \(17, 3\), which does not fit .*enable_x64"):
        jbs.from_scipy(one_entry(value), 16)
    with jax.enable_x64():
        assert np.asarray(jbs.from_scipy(one_entry(value), 16).blocks)[0, 1, 3] == value


@pytest.mark.parametrize("value", [2**31 - 1, -(2**31), np.inf, -np.inf, float(np.finfo(np.float32).max)])
def test_a_value_that_just_fits(value):
    assert np.asarray(jbs.from_scipy(one_entry(value), 16).blocks)[0, 1, 3] == value


@pytest.mark.parametrize("dtype", [">f4", "float16", "bfloat16"])
def test_numpy_dtypes_that_scipy_lacks(dtype):
    dense = np.eye(20).astype(dtype)
    assert_stores(jbs.from_scipy(dense, 16), dense.astype(dense.dtype.newbyteorder("=")))


@pytest.mark.parametrize(
    ("kind", "body", "expected", "dtype"),
    [
        ("coordinate real general", "2 3 3\n2 3 .5\n1 1 1e1\n2 3 1", [[10, 0, 0], [0, 0, 1.5]], "float32"),
        ("coordinate integer symmetric", "2 2 2\n1 1 3\n2 1 -4", [[3, -4], [-4, 0]], "int32"),
        ("coordinate real skew-symmetric", "2 2 1\n2 1 4", [[0, -4], [4, 0]], "float32"),
        ("coordinate complex hermitian", "2 2 1\n2 1 1 2", [[0, 1 - 2j], [1 + 2j, 0]], "complex64"),
        ("coordinate pattern general", "2 2 1\n1 2", [[0, 1], [0, 0]], "float32"),
        ("coordinate real general", "2 1 0", [[0], [0]], "float32"),
        ("array real general", "2 2\n1\n2\n0\n4", [[1, 0], [2, 4]], "float32"),
    ],
)
@pytest.mark.parametrize("spmatrix", [False, True])
def test_matrix_market(kind, body, expected, dtype, spmatrix):
    matrix = scipy.io.mmread(io.StringIO(f"%%MatrixMarket matrix {kind}\n{body}\n"), spmatrix=spmatrix)
    assert_stores(jbs.from_scipy(matrix, 16), np.array(expected, dtype))


def test_a_huge_matrix_takes_the_memory_of_its_blocks(rng):
    matrix = sp.coo_array((rng.normal(size=3000).astype(np.float32), rng.integers(0, 10**6, (2, 3000))), (10**6,) * 2)
    tracemalloc.start()
    try:
        back = jbs.to_scipy(jbs.from_scipy(matrix, 16))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6
    assert back.shape == matrix.shape and (back != matrix).nnz == 0


def test_under_jit(rng):
    dense = np.tril(rng.integers(-3, 4, (40, 40))).astype(np.float32)

    @jax.jit
    def product(vectors):
        x = jbs.from_scipy(sp.csr_array(dense), 16)
        assert x.layout.is_static and jbs.to_scipy(x).nnz == np.count_nonzero(dense)
        return x @ vectors

    np.testing.assert_array_equal(product(np.eye(40, dtype=np.float32)), dense)


@given(SHAPES, BLOCKS, st.booleans(), st.booleans(), st.integers(0, 99))
def test_to_scipy_ignores_padding(shape, block, dynamic, shared, seed):
    rng, shape = np.random.default_rng(seed), (*shape[0], *shape[1:])
    pattern = Pattern.random(rng, shape[-2:] if shared else shape, block, dynamic=dynamic)
    dense = rng.choice(np.array([0, 1, -2, np.inf, np.nan], np.float32), shape)
    matrix, expected = jbs.to_scipy(pattern.sparse(dense)), np.where(pattern.entries, dense, 0)
    assert isinstance(matrix, sp.coo_array) and matrix.shape == shape and matrix.nnz == np.count_nonzero(expected)
    np.testing.assert_array_equal(matrix.data, expected[matrix.coords], strict=True)
    assert len(set(zip(*matrix.coords, strict=True))) == matrix.nnz and matrix.data.flags.writeable


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "int4", "uint4"])
def test_to_scipy_widens_every_value_exactly(dtype):
    size = 256 ** np.dtype(dtype).itemsize
    bits = np.arange(size, dtype=np.min_scalar_type(size - 1)).reshape(-1, 16, 16)
    blocks = (bits % 16 if "int" in dtype else bits).view(dtype)
    matrix = jbs.to_scipy(jbs.BlockSparse(blocks, jbs.Layout.full((size // 16, 16), 16)))
    assert matrix.dtype == {"int4": np.int8, "uint4": np.uint8}.get(dtype, np.float32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(matrix.toarray(), blocks.astype(np.float64).reshape(-1, 16))


def test_blocks_that_cannot_be_allocated(monkeypatch):
    monkeypatch.setattr(host, "memory", lambda: 2**24)
    diagonal = sp.coo_array((np.ones(100), (np.arange(100) * 256,) * 2))
    assert jbs.from_scipy(diagonal, 16).layout.nnz == 100
    with pytest.raises(ValueError, match=r"100 blocks of \(256, 256\) .* would take .* smaller block"):
        jbs.from_scipy(diagonal, 256)


def ones():
    return jbs.BlockSparse(np.ones((1, 16, 16), np.float32), jbs.Layout.full((16, 16), 16))


def overflowed():
    layout = jax.jit(lambda mask: jbs.Layout.from_mask(mask, 16, capacity=1))(np.array([[[1, 0]], [[1, 1]]]))
    return jbs.BlockSparse(np.ones((2, 1, 16, 16), np.int32), layout)


CASES = [
    (lambda: jbs.from_scipy("a.mtx", 16), TypeError, "got str; .*mmread"),
    (lambda: jax.jit(lambda x: jbs.from_scipy(x, 16))(np.eye(2)), TypeError, "from_dense"),
    (lambda: jbs.from_scipy(sp.coo_array(np.ones(3)), 16), ValueError, "at least 2 axes"),
    (lambda: jbs.from_scipy(np.array([["a"]]), 16), TypeError, "booleans, or numbers"),
    (lambda: jbs.from_scipy(np.ones((1, 1), "m8[s]"), 16), TypeError, "booleans, or numbers"),
    (lambda: jbs.from_scipy(one_entry(1), 24), ValueError, "power of two"),
    (lambda: jbs.from_scipy(sp.coo_array((2**31, 1)), 16), ValueError, r"matrix.shape\[-2\] must be from 0 to"),
    (lambda: jbs.from_scipy(sp.coo_array((2**45, 16, 16)), 16), ValueError, "tables .* would take"),
    (lambda: jbs.to_scipy(np.eye(2)), TypeError, "must be a BlockSparse"),
    (lambda: jbs.to_scipy(overflowed()), ValueError, "overflowed"),
    (lambda: jax.jit(jbs.to_scipy)(ones()), TypeError, "traced: call to_scipy outside"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_complex_matrix_is_not_told_to_drop_its_imaginary_part():
    x = jbs.from_scipy(scipy.sparse.eye_array(20) * 1j, 16)
    with pytest.raises(TypeError, match="convert the real one") as error:
        jbs.matmul(x, jnp.ones(20))
    assert "astype" not in str(error.value)
    with pytest.raises(TypeError, match="imaginary part"):
        jbs.to_dense(x.map(jnp.imag), 1j)
