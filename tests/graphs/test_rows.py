"""Softmax, row reductions and sums of small blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jbs
from tests.graphs.inputs import power_law, skewed_input
from tests.rowwise.reference import dense_softmax
from tests.support.reference import Input, Pattern, check


def test_only_the_edges_of_a_graph_take_softmax_weight():
    scores = scipy.sparse.csr_array(([1.0, 2.0, 0.0, 0.0], ([0, 0, 1, 1], [3, 9, 0, 5])), (3, 20))
    weights = jbs.softmax(jbs.from_scipy(scores)).blocks.ravel()
    np.testing.assert_allclose(weights, [0.268941, 0.731059, 0.5, 0.5], atol=1e-6)


@pytest.mark.slow
@pytest.mark.interpret(block=(2, 4), dynamic=True, is_causal=True)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("block", "dtype"), [(1, "float32"), ((2, 4), "bfloat16"), ((1, 32), "float32")], ids=str)
def test_softmax(rng, short_pieces, block, dtype, is_causal, dynamic):
    x = skewed_input(rng, (9, 22), block, dynamic, dtype)
    visible, where = (
        x.pattern.entries & (np.tri(9, 22, dtype=bool) | (not is_causal)),
        jbs.masks.causal() if is_causal else None,
    )
    check(lambda x: jbs.softmax(x, where=where), lambda x: dense_softmax(x, visible), x, out=x.pattern, floor=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("block", [1, 16])
@jax.enable_x64()
def test_float64(rng, block):
    x = Input.random(rng, (2, 5, 20), Pattern.random(rng, (5, 20), block, 0.8), "float64")
    stored = x.pattern.entries
    check(jbs.softmax, lambda x: dense_softmax(x, stored), x, out=x.pattern, tolerance=1e-13, jvp=True)
    check(jbs.row_sum, lambda x: x.sum(-1), x, tolerance=1e-14)
    check(jbs.row_max, lambda x: jnp.where(stored, x, -jnp.inf).max(-1), x, tolerance=1e-15)


@pytest.mark.quick(dynamic=False, blocks=(1, 1))
@pytest.mark.parametrize("blocks", [(1, 1), (16, 1), (2, 16)], ids=str)
def test_softmax_where_a_boolean_matrix_is_set(rng, blocks, dynamic):
    x = Input.random(rng, (2, 6, 20), Pattern.random(rng, (6, 20), blocks[0], 0.9, dynamic))
    flags, at = (
        rng.random((6, 20)) < 0.7,
        x.pattern if blocks == (1, 1) else Pattern.random(rng, (6, 20), blocks[1], 0.8, dynamic),
    )
    visible, where = flags & at.entries & x.pattern.entries, at.sparse(flags, padding=True)
    x.values[:, ~visible] = np.nan
    check(
        lambda x: jbs.softmax(x, where=where),
        lambda x: dense_softmax(jnp.where(visible, x, 0), visible),
        x,
        out=x.pattern,
    )


@pytest.mark.slow
@pytest.mark.parametrize("block", [1, (4, 2)], ids=str)
def test_row_reductions(rng, short_pieces, block, dynamic):
    x = skewed_input(rng, (2, 14, 40), block, dynamic)
    check(jbs.row_sum, lambda x: x.sum(-1), x)
    check(jbs.row_max, lambda y: jnp.where(x.pattern.entries, y, -jnp.inf).max(-1), x)


@pytest.mark.slow
@pytest.mark.parametrize("column", [0, 17, 39])
def test_nan_and_infinities_in_a_long_row(rng, short_pieces, column):
    pattern, values = Pattern.random(rng, (4, 40), 1, 1), np.zeros((4, 40), np.float32)
    values[0, column], values[1], values[2], values[2, column], values[3, column] = (
        np.nan,
        -np.inf,
        -np.inf,
        -1e30,
        1e30,
    )
    x, one_hot = pattern.sparse(values), np.eye(40)[column]
    np.testing.assert_array_equal(jbs.row_max(x), values.max(-1))
    np.testing.assert_array_equal(jbs.to_dense(jbs.softmax(x)), [np.full(40, np.nan), np.zeros(40), one_hot, one_hot])


@pytest.mark.slow
def test_additions_at_the_edges(rng, dynamic):
    x, u, v = skewed_input(rng, (2, 6, 9), dynamic=dynamic), Input.random(rng, (2, 6)), Input.random(rng, (9,))
    layout = x.pattern.layout
    check(lambda u, v: jbs.broadcast_sub(u, v, layout), lambda u, v: u[..., None] - v, u, v, out=x.pattern)
    check(jbs.row_add, lambda x, u: x + u[..., None], x, u, out=x.pattern)
    check(jbs.add_stored, jnp.add, x, Input.random(rng, (6, 9)), out=x.pattern)


@pytest.mark.quick(axis=-2, block=1, dynamic=False)
@pytest.mark.parametrize("block", [1, 16])
@pytest.mark.parametrize("axis", [None, -1, -2, (0, -2), (2, 3), (1, 3, 0)], ids=str)
def test_sum(rng, axis, block, dynamic):
    x, keepdims = Input.random(rng, (2, 2, 5, 18), Pattern.random(rng, (2, 5, 18), block, dynamic=dynamic)), dynamic
    check(lambda x: x.sum(axis, keepdims=keepdims), lambda x: x.sum(axis, keepdims=keepdims), x)


@pytest.mark.slow
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [0, 1, (0, 1)], ids=str)
def test_a_sum_over_batch_axes_is_sparse(rng, axis, keepdims, dynamic):
    x = Input.random(rng, (3, 2, 5, 6), Pattern.random(rng, (2, 5, 6), (1, 2), 0.3, dynamic))
    out = x.pattern.with_mask(np.broadcast_to(x.pattern.mask, (3, 2, 5, 3)).any(axis, keepdims=keepdims))
    check(lambda x: x.sum(axis, keepdims=keepdims), lambda x: x.sum(axis, keepdims=keepdims), x, out=out)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "complex64"])
def test_sums_of_other_dtypes(rng, dtype):
    dense = (rng.integers(0, 2, (5, 9)) * (100 + 1j if dtype == "complex64" else 100)).astype(dtype)
    for axis in (None, 0, 1):
        np.testing.assert_array_equal(jbs.from_dense(dense, 1).sum(axis), jnp.sum(dense, axis), strict=True)


@pytest.mark.quick(offset=0, block=1, dynamic=False)
@pytest.mark.parametrize("block", [1, (16, 4)], ids=str)
@pytest.mark.parametrize("offset", [0, 3, -2, 30])
def test_diagonal(rng, offset, block, dynamic):
    x = Input.random(rng, (2, 19, 13), Pattern.random(rng, (2, 19, 13), block, dynamic=dynamic))
    check(lambda x: x.diagonal(offset), lambda x: jnp.diagonal(x, offset, -2, -1), x)


@pytest.mark.slow
def test_transpose_and_abs(rng, dynamic):
    x = skewed_input(rng, (6, 9), (1, 2), dynamic)
    check(lambda x: abs(x).T, lambda x: abs(x).T, x, out=x.pattern.T)
    magnitudes = abs(jbs.from_dense(np.array([[3 + 4j, 0]], np.complex64), 1))
    np.testing.assert_array_equal(jbs.to_dense(magnitudes), np.array([[5, 0]], np.float32), strict=True)


@pytest.mark.slow
@pytest.mark.large
def test_a_graph_against_scipy(rng, dynamic):
    matrix = power_law(rng, 100_000, 1_000_000)
    matrix.data = np.tanh(matrix.data)
    x, wide = jbs.from_scipy(matrix, capacity=matrix.nnz + 5 if dynamic else None), matrix.astype(np.float64)
    weights, columns = jax.jit(lambda x: (jbs.softmax(x).blocks, abs(x).sum(0)))(x)
    np.testing.assert_allclose(columns, abs(wide).sum(0), rtol=2e-5)
    wide.data = np.exp(wide.data)
    np.testing.assert_allclose(weights.ravel()[: matrix.nnz], wide.data / wide.sum(1)[wide.tocoo().row], rtol=2e-5)
