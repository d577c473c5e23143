"""Products of small blocks, and products in the dtypes that the tensor cores lack."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import jbs
from jbs.base import checks
from jbs.ops.matmul import xla_work_list
from tests.graphs.inputs import power_law, skewed, skewed_input
from tests.matmul.checks import check_product
from tests.support.float64 import check_program
from tests.support.reference import Input, Pattern, assert_close, check

MIXES = ["sdd", "dsd", "dds", "ssd", "sds", "dss", "sss"]


@pytest.mark.quick(mix="sdd", blocks=(1, 1, 1), dynamic=False)
@pytest.mark.quick(mix="ssd", blocks=(1, 1, 1), dynamic=True)
@pytest.mark.interpret(mix="sdd", blocks=(2, 4, 8), dynamic=True)
@pytest.mark.parametrize("blocks", [(1, 1, 1), (2, 4, 8), (32, 1, 2)], ids=str)
@pytest.mark.parametrize("mix", MIXES)
def test_product(rng, mix, blocks, dynamic):
    check_product(rng, mix, (7, 10, 9), blocks, dynamic=dynamic)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [(True, False), (False, True), (True, True)], ids=str)
@pytest.mark.parametrize("mix", MIXES[:4])
def test_transposed_operands(rng, mix, transposed):
    check_product(rng, mix, (7, 10, 9), (1, 2, 1), transposed=transposed, dtype="bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("batches", [((2,), (), ()), ((), (2,), ()), ((2, 1), (3,), (1, 3))], ids=str)
@pytest.mark.parametrize("mix", ["sdd", "dsd", "dds", "sds"])
def test_batch_axes_broadcast(rng, mix, batches, shared):
    check_product(rng, mix, (4, 5, 3), (1, 1, 2), batches=batches, shared_layouts=shared, dynamic=not shared)


@pytest.mark.slow
@given(
    st.sampled_from(MIXES),
    st.tuples(*[st.integers(0, 9)] * 3),
    st.tuples(*[st.sampled_from([1, 2, 8, 16])] * 3),
    st.booleans(),
)
def test_any_sizes(mix, sizes, blocks, dynamic):
    check_product(np.random.default_rng(sum(sizes)), mix, sizes, blocks, dynamic=dynamic)


@pytest.mark.slow
@pytest.mark.interpret(width=(), block=1, dynamic=True)
@pytest.mark.parametrize(("width", "block"), [((), 1), ((3,), (2, 1)), ((40,), 1), ((5,), (1, 8))], ids=str)
def test_long_rows_and_columns(rng, short_pieces, width, block, dynamic):
    a = skewed_input(rng, (7, 40), block, dynamic)
    check(jbs.matmul, jnp.matmul, a, Input.random(rng, (40, *width)))


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("width", [(), (4,), (128,), (130,)], ids=str)
def test_a_graph_against_scipy(rng, width, dynamic):
    matrix = power_law(rng, 100_000, 1_000_000)
    assert np.diff(matrix.indptr).max() > 2**15
    a = jbs.from_scipy(matrix, capacity=matrix.nnz + 77 if dynamic else None)
    x, g = rng.normal(size=(2, 100_000, *width)).astype(np.float32)

    @jax.jit
    def step(a, x, g):
        y, pullback = jax.vjp(lambda blocks, x: jbs.BlockSparse(blocks, a.layout) @ x, a.blocks, x)
        return y, *pullback(g)

    y, d_blocks, dx = results = step(a, x, g)
    wide, (rows, columns) = matrix.astype(np.float64), matrix.tocoo().coords
    for actual, terms, dense in ((y, wide, x), (dx, wide.T, g)):
        assert (abs(actual - terms @ dense) <= 1e-5 * (abs(terms) @ abs(dense))).all()
    expected = (g[rows].astype(np.float64) * x[columns]).reshape(len(rows), -1).sum(-1)
    assert_close(d_blocks.ravel()[: len(rows)], expected)
    if jbs.current_backend() != "xla" or jax.default_backend() == "cpu":
        jax.tree.map(np.testing.assert_array_equal, step(a, x, g), results)


@pytest.mark.slow
@pytest.mark.large
def test_a_product_of_graphs_follows_the_pairs_that_meet(rng, dynamic):
    matrix = scipy.sparse.random_array((300_000, 300_000), density=3 / 300_000, dtype="f", format="csr", rng=rng)
    a = jbs.from_scipy(matrix, capacity=matrix.nnz if dynamic else None)
    square, expected = a @ a, matrix @ matrix
    assert square.layout.capacity == expected.nnz
    assert abs(jbs.to_scipy(square) - expected).max() < 1e-6
    gradient = jax.jit(
        jax.grad(lambda blocks: jbs.matmul(jbs.BlockSparse(blocks, a.layout), a, out_layout=square.layout).sum())
    )
    assert_close(gradient(a.blocks).ravel(), matrix.sum(1)[matrix.indices])


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["ssd", "sds"])
def test_pairs_are_enumerated_in_rounds(rng, monkeypatch, mix):
    monkeypatch.setattr(xla_work_list, "_PAIRS_IN_A_ROUND", 30)
    check_product(rng, mix, (4, 6, 5), (1, 1, 1), batches=((2,), (2,), (2,)), dynamic=True)


def numbers(rng, shape, dtype):
    """Values that need all of the dtype's bits."""
    if np.issubdtype(dtype, np.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    real, imaginary = rng.normal(size=(2, *shape))
    return real > 0.5 if dtype == "bool" else (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


@pytest.mark.slow
@jax.enable_x64()
def test_an_unpickled_array():
    """Its dtype is a copy, which NumPy does not count as built in."""
    x = pickle.loads(pickle.dumps(np.arange(6, dtype=np.uint16).reshape(3, 2)))
    checks.arithmetic("x", x.dtype)
    np.testing.assert_array_equal(jbs.from_dense(np.eye(3, dtype=np.uint16), 1) @ x, x)


@pytest.mark.quick(dtype="float64", block=1, mix="sdd")
@pytest.mark.quick(dtype="int8", block=16, mix="dds")
@pytest.mark.parametrize("block", [1, 16])
@pytest.mark.parametrize("mix", ["sdd", "dds", "ssd"])
@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128", "int8", "int32", "uint32", "int64", "bool"])
@jax.enable_x64()
def test_other_dtypes(rng, dtype, mix, block):
    shapes = (5, 18), (18, 3), (5, 3)
    patterns = [
        Pattern.random(rng, x, block, 0.8, True) if kind == "s" else None for kind, x in zip(mix, shapes, strict=True)
    ]
    stored = [np.ones(x, bool) if at is None else at.entries for at, x in zip(patterns, shapes, strict=True)]
    a, b, g = (np.where(where, numbers(rng, where.shape, dtype), np.zeros((), dtype)) for where in stored)
    operands = [x if at is None else at.sparse(x, padding=1) for x, at in zip((a, b), patterns, strict=False)]

    def product(*leaves):
        pairs = zip(leaves, operands, strict=True)
        given = (jbs.BlockSparse(x, like.layout) if hasattr(like, "layout") else x for x, like in pairs)
        result = jbs.matmul(*given, out_layout=patterns[2] and patterns[2].layout)
        return result if isinstance(result, jax.Array) else jbs.to_dense(result)

    leaves, expected = [getattr(x, "blocks", x) for x in operands], np.where(stored[2], a @ b, np.zeros((), dtype))
    if not np.issubdtype(dtype, np.inexact):
        np.testing.assert_array_equal(jax.jit(product)(*leaves), expected, strict=True)
        return
    result, gradients = jax.jit(lambda *x: (product(*x), jax.vjp(product, *x)[1](g)))(*leaves)
    tolerance = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, strict=True)
    for actual, wanted, at in zip(gradients, (g @ b.T, a.T @ g), patterns, strict=False):
        wanted = wanted if at is None else at.pack(wanted, at.capacity, 0)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "preferred"),
    [("int8", "int32"), ("bool", "int32"), ("int32", "float32"), ("float32", "float64"), ("float64", "float16")],
)
@jax.enable_x64()
def test_preferred_element_type(rng, given, preferred):
    a, b = (numbers(rng, shape, given) for shape in ((4, 9), (9,)))
    result = jbs.matmul(jbs.from_dense(a, 1), b, preferred_element_type=preferred)
    assert result.dtype == preferred
    assert_close(
        result, a.astype(np.float64) @ b.astype(np.float64), {"float16": 1e-3, "float32": 1e-6}.get(preferred, 1e-14)
    )


@pytest.mark.slow
def test_a_weakly_typed_fraction_is_not_cut_to_an_integer():
    with pytest.raises(TypeError, match="one dtype, got int32 and float32"):
        jbs.from_dense(np.eye(2, dtype=np.int32), 1) @ jnp.full(2, 0.5)


@pytest.mark.slow
def test_nan_reaches_only_the_rows_with_an_edge_to_it(rng, short_pieces, dynamic):
    pattern = skewed(rng, (8, 30), dynamic=dynamic)
    x = np.ones((30, 2), np.float32)
    x[0] = np.nan  # A masked load reads column 0.
    result = pattern.sparse(np.ones((8, 30), np.float32)) @ x
    np.testing.assert_array_equal(result[:, 0], np.where(pattern.mask[:, 0], np.nan, pattern.mask.sum(1)))


@pytest.mark.slow
@pytest.mark.large
@jax.enable_x64()
def test_a_poisson_problem_is_solved_and_differentiated_in_float64(rng):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(12, 12))
    matrix, b = scipy.sparse.kronsum(line, line).tocsr(), rng.normal(size=144)
    a = jbs.from_scipy(matrix)

    def energy(solve, a):
        return jnp.square(solve(a)).sum()

    value, gradient = jax.jit(
        jax.value_and_grad(
            lambda a: energy(lambda a: jax.scipy.sparse.linalg.bicgstab(lambda u: a @ u, b, tol=1e-13)[0], a)
        )
    )(a)
    wanted, dense = jax.value_and_grad(lambda a: energy(lambda a: jnp.linalg.solve(a, b), a))(matrix.toarray())
    np.testing.assert_allclose(value, wanted, rtol=1e-11)
    assert_close(gradient.blocks.ravel(), np.asarray(dense)[matrix.nonzero()], 1e-10)


@pytest.mark.slow
@pytest.mark.interpret(mix="sdd", transposed=(False, False), blocks=(1, 1, 1))
@pytest.mark.parametrize("blocks", [(1, 1, 1), (2, 4, 2)], ids=str)
@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)], ids=str)
@pytest.mark.parametrize("mix", ["sdd", "dsd"])
def test_both_gradients_in_one_pass(rng, short_pieces, mix, transposed, blocks):
    sizes = (19, 3, 70) if mix == "sdd" else (70, 3, 19)
    check_product(rng, mix, sizes, blocks, transposed=transposed, density=0.9, dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_that_pass_is_mapped_transposed_and_differentiated(rng, side):
    pattern = Pattern.random(rng, (4, 4), 1)
    layout, (a, da), (b, db) = pattern.layout, *(rng.normal(size=(2, 4, n)).astype("f") for n in (4, 64))

    def program(as_matrix, a, b, da, db):
        def product(a, b):
            return as_matrix(a) @ b if side == "left" else (b.T @ as_matrix(a)).T

        out, pullback = jax.vjp(product, a, b)
        second = jax.grad(lambda *x: sum(jnp.sin(y).sum() for y in jax.vjp(product, *x)[1](x[1])), (0, 1))(a, b)
        return jax.vmap(pullback)(jnp.stack([out, db])), jax.linear_transpose(pullback, out)((da, db)), second

    check_program(
        program, lambda a: jbs.to_sparse(a, layout), lambda a: jnp.where(pattern.entries, a, 0), a, b, da, db, floor=1
    )


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "width"), [("float64", 40), ("bfloat16", 130)])
@jax.enable_x64()
def test_that_pass_in_other_dtypes(rng, dtype, width):
    check_product(rng, "sdd", (6, 5, width), (1, 1, 1), dtype=dtype, tolerance=1e-14 if dtype == "float64" else None)


@pytest.mark.slow
def test_a_narrower_integer_result_still_marks_an_overflow():
    lost = jax.jit(lambda x: jbs.from_dense(x, 1, capacity=2))(np.eye(4, dtype=np.int32))
    np.testing.assert_array_equal(jbs.matmul(lost, np.ones(4, np.int32), preferred_element_type="int16"), -(2**15))
