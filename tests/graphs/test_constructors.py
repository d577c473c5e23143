"""Matrices of single entries from SciPy, from coordinates and from `jax.experimental.sparse`."""

import io
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import sparse

import jbs
from tests.graphs.inputs import power_law
from tests.support.errors import check_refused
from tests.support.reference import Input, Pattern, check


@pytest.mark.once
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok"])
def test_blocks_of_one_are_the_csr_arrays(rng, form, dynamic):
    matrix = power_law(rng, 50, 200)
    x = jbs.from_scipy(matrix.asformat(form), capacity=matrix.nnz + 3 if dynamic else None)
    assert (x.layout.block, x.layout.is_static, x.layout.nnz) == ((1, 1), not dynamic, matrix.nnz)
    for ours, theirs in zip(
        (x.blocks[:, 0, 0], *x.layout.coordinates), (matrix.data, *matrix.tocoo().coords), strict=True
    ):
        np.testing.assert_array_equal(np.asarray(ours)[: matrix.nnz], theirs)
    batch = jbs.Layout.from_mask(matrix.toarray()[None] != 0, 1, capacity=x.layout.capacity)
    for ours, general in zip(x.layout.tables, batch.tables, strict=True):
        np.testing.assert_array_equal(ours, np.asarray(general)[0])


@pytest.mark.once
def test_the_callers_matrix_is_neither_changed_nor_shared():
    arrays = np.array([1, 2, 4, 0], np.float32), np.array([2, 0, 2, 1], np.int32), np.array([0, 3, 4], np.int32)
    unsorted = scipy.sparse.csr_array(tuple(x.copy() for x in arrays), (2, 3))
    unsorted.has_canonical_format = True
    for matrix in (unsorted, scipy.sparse.csr_array(([2, 5, 0], [0, 2, 1], [0, 2, 3]), dtype=np.float32)):
        before = [x.copy() for x in (matrix.data, matrix.indices, matrix.indptr)]
        x = jbs.from_scipy(matrix)
        for array, old in zip((matrix.data, matrix.indices, matrix.indptr), before, strict=True):
            np.testing.assert_array_equal(array, old)
            array[:] = 0
        back = jbs.to_scipy(x)
        np.testing.assert_array_equal([back.data, *back.coords], [[2, 5, 0], [0, 0, 1], [0, 2, 1]])


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("block", [1, 4])
def test_a_batch_from_scipy_with_a_capacity(rng, block):
    dense = (rng.random((2, 5, 6)) < 0.3) * rng.normal(size=(2, 5, 6)).astype(np.float32)
    x = jbs.from_scipy(scipy.sparse.coo_array(dense), block, capacity=20)
    assert x.layout.capacity == 20
    np.testing.assert_array_equal(jbs.to_dense(x), dense)


MATRIX_MARKET = {
    "real symmetric": "3 3 3\n1 1 2.5\n3 1 -1e-3\n2 2 0\n",
    "integer skew-symmetric": "3 3 2\n2 1 7\n3 2 -9007199254740993\n",
    "complex hermitian": "3 3 2\n1 1 1 0\n3 2 0.1 -2\n",
    "pattern general": "3 4 3\n1 4\n3 1\n1 4\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MATRIX_MARKET)
@jax.enable_x64()
def test_each_field_of_matrix_market(kind):
    matrix = scipy.io.mmread(
        io.StringIO(f"%%MatrixMarket matrix coordinate {kind}\n{MATRIX_MARKET[kind]}"), spmatrix=False
    )
    u = np.arange(1, 1 + matrix.shape[1]).astype(matrix.dtype)
    result = jbs.from_scipy(matrix) @ u
    assert result.dtype == matrix.dtype
    assert (abs(np.asarray(result) - matrix @ u) < 1e-15).all()


@pytest.mark.slow
@pytest.mark.once
def test_host_memory_is_a_small_multiple_of_the_csr_arrays(rng):
    matrix = power_law(rng, 100_000, 2_000_000)
    tracemalloc.start()
    try:
        hash(jbs.from_scipy(matrix).layout)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 8 * matrix.nnz


@pytest.mark.slow
@pytest.mark.once
def test_a_graph_is_not_compiled_into_the_program(rng, dynamic):
    if not (dynamic or jax.config.jax_use_simplified_jaxpr_constants):
        pytest.skip("this JAX compiles in every array that a function closes over")
    matrix = power_law(rng, 20_000, 200_000)
    a, x = jbs.from_scipy(matrix, capacity=matrix.nnz if dynamic else None), jnp.ones((20_000, 4))

    def loss(x, a):
        scores = jbs.broadcast_add(x.T[:2], x.T[2:], a.layout).map(jax.nn.relu) * 2
        return (jbs.softmax(scores) @ (a @ x)).sum() + jbs.attention(*[x[:, None]] * 3, a.layout).sum()

    assert len(jax.jit(jax.grad(loss)).lower(x, a).as_text()) < 4 * matrix.nnz


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("spare", [0, 999])
def test_arithmetic_on_the_indices_of_a_large_graph_is_noticed(rng, spare):
    matrix = power_law(rng, 2000, 50_000)
    a = jbs.from_scipy(matrix, capacity=matrix.nnz + spare)
    assert not a.layout.overflowed
    for change in (lambda x: x + x, lambda x: x - x, lambda x: x - 1, lambda x: x // 2):
        assert np.isnan(jax.tree.map(change, a) @ np.ones(2000, np.float32)).all()


def dense_of(values, rows, columns, shape):
    is_hit = (rows[..., None, None] == np.arange(shape[0])[:, None]) & (columns[..., None, None] == np.arange(shape[1]))
    return jnp.where(is_hit, values[..., None, None], 0).sum(-3), is_hit.any(-3)


@pytest.mark.quick(batch=(), how="traced")
@pytest.mark.parametrize("how", ["static", "dynamic", "traced"])
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_from_coordinates(rng, default_promotion, batch, how):
    rows, columns = rng.integers(-1, 4, (*batch, 20)), rng.integers(-1, 3, 20)
    values, capacity = Input.random(rng, (2, 20)), None if how == "static" else 13
    out = Pattern(dense_of(values.values, rows, columns, (4, 3))[1], (1, 1), (4, 3), capacity)

    def build(values, rows, columns):
        return jbs.from_coordinates(values, rows, columns, shape=(4, 3), capacity=capacity)

    ours = jax.jit(build) if how == "traced" else build
    check(lambda x: ours(x, rows, columns), lambda x: dense_of(x, rows, columns, (4, 3))[0], values, out=out, jvp=True)


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(-1, 2), st.integers(-1, 3)), max_size=9))
def test_any_list_of_integer_entries(entries):
    values, rows, columns = np.array(entries, np.int32).reshape(-1, 3).T
    expected, is_used = np.zeros((3, 4), np.int32), (rows >= 0) & (columns >= 0)
    np.add.at(expected, (rows[is_used], columns[is_used]), values[is_used])
    np.testing.assert_array_equal(
        jbs.to_dense(jbs.from_coordinates(values, rows, columns, shape=(3, 4))), expected, strict=True
    )


@pytest.mark.slow
def test_traced_coordinates_that_do_not_fit_give_nan():
    build = jax.jit(lambda rows: jbs.from_coordinates(1.0, rows, np.arange(3), shape=(2, 3), capacity=2))
    x = build(np.array([[0, 1, -1], [0, 1, 1], [0, 2, -1], [-2, 0, -1]]))
    assert x.layout.overflowed.tolist() == [False, True, True, True]
    np.testing.assert_array_equal(x.sum((1, 2)), [2, np.nan, np.nan, np.nan])
    with pytest.raises(ValueError, match="has overflowed"):
        jbs.to_jax(x)


FORMS = {
    "BCOO": lambda x: sparse.BCOO.fromdense(x[0], nse=25),
    "BCSR": lambda x: sparse.BCSR.fromdense(x[0], nse=25),
    "batch of BCOO": lambda x: sparse.BCOO.fromdense(x, n_batch=1),
    "batch of BCSR": lambda x: sparse.BCSR.fromdense(x, n_batch=1),
    "three sparse axes": sparse.BCOO.fromdense,
    "a dense axis": lambda x: sparse.BCOO.fromdense(x[0], n_dense=1),
    "repeats": lambda x: sparse.BCOO.fromdense(x[0]) + sparse.BCOO.fromdense(x[1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_from_jax(rng, default_promotion, form):
    matrix = FORMS[form]((rng.random((2, 5, 6)) < 0.4) * rng.normal(size=(2, 5, 6)).astype(np.float32))
    assert jbs.from_jax(matrix).layout.is_static
    for convert in (jbs.from_jax, jax.jit(jbs.from_jax))[: 1 if form == "three sparse axes" else 2]:
        np.testing.assert_allclose(jbs.to_dense(convert(matrix)), matrix.todense(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("block", [1, (2, 4)], ids=str)
def test_to_jax_and_back(rng, default_promotion, block, dynamic):
    x = Input.random(rng, (2, 5, 6), Pattern.random(rng, (5, 6), block, dynamic=dynamic))
    check(lambda x: jbs.to_jax(x).todense(), lambda x: x, x)
    check(lambda x: jbs.to_dense(jbs.from_jax(jbs.to_jax(x))), lambda x: x, x)


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [2, 9])
def test_to_jax_of_an_overflowed_matrix_gives_nan_in_every_row_and_column(default_promotion, capacity):
    dense = np.stack([np.ones((4, 6), np.float32), np.zeros((4, 6), np.float32)])
    dense[1, 2, 3] = 5
    lost, whole = jax.jit(lambda x: jbs.to_jax(jbs.from_dense(x, 1, capacity=capacity)))(dense).todense()
    assert np.isnan(lost.sum(0)).all() and np.isnan(lost.sum(1)).all()
    np.testing.assert_array_equal(whole, dense[1])


EYE = scipy.sparse.eye_array(3, format="csr", dtype=np.float32)
REFUSALS = [
    (lambda: jbs.from_scipy(EYE, capacity=2), ValueError, "capacity of at least 3"),
    (lambda: jbs.from_scipy(EYE, 3), ValueError, "power of two from 1 to 256"),
    (lambda: jbs.from_scipy(scipy.sparse.csr_array(([1.0], [7], [0, 1]), (1, 2))), ValueError, "must be < 2"),
    (lambda: jbs.from_coordinates(1.0, [0, 2], [0, 0], shape=(2, 2)), ValueError, "rows must be from 0 to 1.* holds 2"),
    (lambda: jbs.from_coordinates(1.0, [0], [2**32], shape=(2, 2)), ValueError, "columns must be from 0 to 1"),
    (lambda: jbs.from_coordinates(1.0, [0.5], [0], shape=(2, 2)), TypeError, "rows must be integers"),
    (lambda: jbs.from_coordinates([1.0] * 3, [0, 1], [0], shape=(2, 2)), ValueError, "must broadcast to one shape"),
    (
        lambda: jax.jit(lambda i: jbs.from_coordinates(1.0, i, i, shape=(2, 2)))(np.arange(2)),
        TypeError,
        "pass capacity",
    ),
    (
        lambda: jbs.from_coordinates(np.array([1, 2**40]), 0, [0, 1], shape=(2, 2)),
        ValueError,
        r"at \(1,\).*not fit int32",
    ),
    (lambda: jbs.from_coordinates(1.0, 0, 0, shape=(2, 2)), ValueError, "all three are scalars"),
    (lambda: jbs.attention(*[np.ones((3, 1, 1), "f")] * 3, jbs.from_scipy(EYE)), TypeError, r"pass its \.layout"),
    (lambda: jbs.from_jax(EYE), TypeError, "BCOO or BCSR.*from_scipy"),
    (lambda: jbs.from_dense(np.ones((2, 2, 2)), 1).T, ValueError, r"use \.mT"),
    (lambda: jbs.from_scipy(EYE).sum((0, -2)), ValueError, "each axis once"),
    (lambda: jbs.from_scipy(EYE).diagonal(0.5), TypeError, "offset must be a Python int"),
    (lambda: jbs.softmax(jbs.from_scipy(EYE), where=jbs.from_scipy(EYE)), TypeError, "where must be boolean"),
    (
        lambda: jax.jit(lambda x: x @ x)(jbs.from_scipy(scipy.sparse.eye_array(10**5), capacity=10**5)),
        ValueError,
        "pass the result to matmul as out_layout",
    ),
]


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[x[2] for x in REFUSALS])
def test_bad_input_is_refused(call, error, message):
    check_refused(call, error, message)
