"""`Layout`, its constructors and its algebra, and `BlockSparse` as a pytree."""

import copy
import functools
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jbs
from jbs import Layout
from jbs.sparse import block_csr

pytestmark = pytest.mark.once

MASK = np.array([[[1, 0, 1], [0, 1, 0]], [[0, 0, 0], [1, 0, 0]]], bool)
KEY = jax.random.key(0)


def assert_holds(layout, mask):
    """Checks every table against a plain listing of the mask."""
    assert layout.batch_shape == mask.shape[:-2]
    np.testing.assert_array_equal(layout.to_mask(), mask)
    np.testing.assert_array_equal(layout.nnz, mask.sum((-2, -1)))
    assert not np.any(layout.overflowed)
    for index in np.ndindex(layout.batch_shape):
        own = jax.tree.map(lambda table, index=index: np.asarray(table)[index], layout.tables)
        by_row, by_column = np.argwhere(mask[index]), np.argwhere(mask[index].T)[:, ::-1]
        unused = np.full((layout.capacity - len(by_row), 2), -1)
        listed = np.stack([own.rows, own.columns], -1)
        np.testing.assert_array_equal(listed, np.vstack([by_row, unused]))
        np.testing.assert_array_equal(listed[own.column_slots], np.vstack([by_column, unused]))
        np.testing.assert_array_equal(own.column_rows, listed[own.column_slots, 0])
        np.testing.assert_array_equal(own.row_starts, np.r_[0, mask[index].sum(1).cumsum()])
        np.testing.assert_array_equal(own.column_starts, np.r_[0, mask[index].sum(0).cumsum()])


def masks(*shape):
    return arrays(bool, shape, elements=st.booleans(), fill=st.nothing())


def test_properties():
    layout = Layout.from_mask(MASK, (16, 32), shape=(20, 90))
    assert (layout.shape, layout.block, layout.batch_shape, layout.capacity) == ((20, 90), (16, 32), (2,), 3)
    assert layout.is_static
    np.testing.assert_allclose(layout.density, [3 / 6, 1 / 6])
    np.testing.assert_array_equal(layout.coordinates, [[[0, 0, 1], [1, -1, -1]], [[0, 2, 1], [0, -1, -1]]])
    assert (layout.T.shape, layout.T.block) == ((90, 20), (32, 16))
    assert Layout.from_mask(MASK, (16, 32)).shape == (32, 96)
    assert_holds(Layout.full((17, 33), 16), np.ones((2, 3), bool))


def test_a_static_layout_is_an_immutable_value():
    source = MASK.copy()
    layout, same = Layout.from_mask(source, 16), Layout.from_mask(jnp.asarray(MASK, jnp.float32), 16)
    source[:] = False
    assert layout == same == layout.T.T == pickle.loads(pickle.dumps(layout)) == copy.deepcopy(layout)
    assert hash(layout) == hash(same)
    assert jax.tree.leaves(layout) == []
    assert layout not in (Layout.from_mask(MASK[::-1], 16), Layout.from_mask(MASK, 32), layout.with_capacity(3))
    with pytest.raises(AttributeError):
        layout.shape = (1, 1)
    with pytest.raises(ValueError, match="read-only"):
        layout.coordinates[0][0] = 1


def test_a_dynamic_layout_is_a_pytree_of_int32():
    layout = Layout.from_mask(MASK, 16, capacity=5)
    assert not layout.is_static
    assert all(isinstance(leaf, jax.Array) and leaf.dtype == jnp.int32 for leaf in jax.tree.leaves(layout))
    assert_holds(jax.tree.map(lambda leaf: leaf[1], layout), MASK[1])
    assert_holds(jax.vmap(lambda mask: Layout.from_mask(mask, 16, capacity=5))(MASK), MASK)


@pytest.mark.slow
@given(mask=st.tuples(st.integers(0, 2), st.integers(0, 4), st.integers(0, 4)).flatmap(lambda shape: masks(*shape)))
def test_concrete_and_traced_masks_give_the_same_tables(mask):
    build = functools.partial(Layout.from_mask, block=16, capacity=17)
    for layout in (Layout.from_mask(mask, 16), build(mask), jax.jit(build)(mask)):
        assert_holds(layout, mask)
        assert_holds(layout.T, mask.mT)
    assert_holds(jax.jit(lambda mask: build(mask).T)(mask), mask.mT)


def test_a_mask_too_large_to_compare_every_pair(rng):
    mask = rng.random((2, 40, 300)) < 0.3
    assert mask.size * 300 > block_csr._COMPARE_ALL
    assert_holds(jax.jit(lambda mask: Layout.from_mask(mask, 16, capacity=4000))(mask), mask)


@functools.partial(jax.jit, static_argnums=0)
def traced(fn, *args):
    return fn(*args)


@pytest.mark.quick(fn=operator.matmul)
@pytest.mark.parametrize("fn", [operator.or_, operator.and_, operator.matmul])
@given(left=masks(2, 1, 4, 4), right=masks(3, 4, 4))
def test_algebra(fn, left, right):
    a, b, expected = Layout.from_mask(left, 16), Layout.from_mask(right, 16), fn(left, right)
    assert fn(a, b) == Layout.from_mask(expected, 16)
    assert_holds(fn(a.with_capacity(16), b), expected)
    assert_holds(traced(fn, a.with_capacity(16), b.with_capacity(16)), expected)


def test_capacities_of_derived_layouts(rng):
    left, right = np.zeros((2, 9, 9), bool)
    left[[0, 3, 3], [2, 2, 5]], right[[2, 2, 5, 7], [1, 8, 1, 7]] = True, True
    a, b = Layout.from_mask(left, 16, capacity=5), Layout.from_mask(right, 16)
    for fn, capacity in ((operator.or_, 9), (operator.and_, 4), (operator.matmul, 20)):
        result = traced(fn, a, b)
        assert (result.capacity, result.is_static) == (capacity, False)
        assert_holds(result, fn(left, right))
    assert (a.with_capacity(80) | b).capacity == (a.with_capacity(80) @ b).capacity == 81


def test_with_capacity():
    static = Layout.from_mask(MASK, 16)
    assert_holds(static.with_capacity(7), MASK)
    assert_holds(jax.jit(lambda layout: layout.with_capacity(3))(static.with_capacity(7)), MASK)
    dynamic = static.with_capacity(7)
    assert dynamic.with_capacity(None) == jax.jit(lambda: dynamic.T.with_capacity(None).T)() == static


@pytest.mark.thorough
def test_overflow_raises_if_concrete_and_is_flagged_and_inherited_if_traced():
    static = Layout.from_mask(MASK, 16)
    for build in (
        lambda: Layout.from_mask(MASK, 16, capacity=2),
        lambda: static.with_capacity(2),
        lambda: Layout.from_indices([[0, 1, 2]], 16, shape=(16, 48), capacity=2),
        lambda: jbs.from_dense(np.ones((16, 48)), 16, capacity=2),
        lambda: jbs.layouts.random(KEY, (16, 48), 16, 1, capacity=2),
    ):
        for run in (build, jax.jit(build)):
            with pytest.raises(ValueError, match=r"3 blocks.*capacity=2"):
                run()

    def derived(x):
        return x, x.T, x | static, static & x, x @ static.T, x.with_capacity(6)

    spilled = jax.jit(lambda mask: Layout.from_mask(mask, 16, capacity=2))(MASK)
    for layout in (*derived(spilled), *jax.jit(derived)(spilled)):
        np.testing.assert_array_equal(layout.overflowed, [True, False])
    with pytest.raises(ValueError, match="overflowed"):
        spilled.with_capacity(None)


@given(columns=arrays(np.int8, (2, 3, 4), elements=st.integers(-1, 4), fill=st.nothing()))
def test_from_indices(columns):
    expected = (columns[..., None] == np.arange(5)).any(-2)
    for layout in (from_indices(columns), traced(from_indices, columns)):
        assert (layout.capacity, layout.is_static) == (12, False)
        assert_holds(layout, expected)


def from_indices(columns):
    return Layout.from_indices(columns, 16, shape=(40, 80))


def test_traced_indices_off_the_grid_are_ignored():
    layout = jax.jit(from_indices)(np.array([[5, 1], [-2, 2**31 - 1], [4, -(2**31)]], np.int32))
    assert_holds(layout, np.array([[0, 1, 0, 0, 0], [0] * 5, [0, 0, 0, 0, 1]], bool))


@pytest.mark.parametrize(
    ("shape", "below", "above"), [((70, 70), 1, 0), ((40, 100), 0, 2), ((100, 20), 1, 10**9), ((0, 16), 0, 0)]
)
def test_banded(shape, below, above):
    layout = jbs.layouts.banded(shape, 16, below, above)
    i, j = np.indices(layout.grid)
    assert layout.is_static
    assert_holds(layout, (i - j <= below) & (j - i <= above))


@pytest.mark.quick(density=0)
@pytest.mark.parametrize(("side", "density"), [(5, 0.5), (5, 0), (5, 1), (90, 0.01)])
def test_random(side, density):
    build = functools.partial(jbs.layouts.random, shape=(16 * side,) * 2, block=16, density=density, batch_shape=(2,))
    static, count = build(KEY), round(density * side**2)
    mask = static.to_mask()
    np.testing.assert_array_equal(mask.sum((1, 2)), [count] * 2)
    assert jax.jit(lambda: build(KEY))() == static
    assert_holds(jax.jit(functools.partial(build, capacity=count + 1))(KEY), mask)
    assert (density in (0, 1)) == (mask[0] == mask[1]).all() == (build(jax.random.key(1)) == static)


@pytest.mark.parametrize(("side", "stored"), [(4, 4), (40, 10)])
def test_random_is_uniform(side, stored):
    layout = jbs.layouts.random(KEY, (16 * side,) * 2, 16, stored / side**2, batch_shape=(2000,))
    for coordinates in layout.coordinates:
        np.testing.assert_allclose(np.bincount(coordinates.ravel()), 2000 * stored / side, rtol=0.2)


def test_memory_follows_the_stored_blocks_not_the_grid():
    shape = (2**21, 2**21)  # 2^34 blocks
    band, scattered = jbs.layouts.banded(shape, 16, 0, 0), jbs.layouts.random(KEY, shape, 16, 2**-24)
    picked = jax.jit(lambda columns: Layout.from_indices(columns, 16, shape=shape))(np.arange(2**17)[::-1, None])
    assert (band @ scattered, scattered.nnz) == (scattered, 1024)
    assert (band | picked).nnz == 2**18
    assert (picked.T & picked).nnz == 2**17


@pytest.mark.thorough
def test_top_k():
    scores = np.array([[-0.0, 0.0, 0.0, -1], [-np.inf, -np.inf, 5, -np.inf], [1, 3, 2, 3]], np.float32)
    by_row = np.array([[1, 1, 0, 0], [0, 0, 1, 0], [0, 1, 0, 1]], bool)
    overall = np.array([[0, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0]], bool)
    for per_row, k, expected, capacity in (
        (True, 2, by_row, 6),
        (False, 2, overall, 2),
        (True, 9, scores > -np.inf, 12),
    ):
        build = functools.partial(jbs.layouts.top_k, k=k, block=16, shape=(40, 64), per_row=per_row)
        for layout in (build(scores[None]), jax.jit(jax.vmap(build))(scores[None])):
            assert (layout.capacity, layout.is_static) == (capacity, False)
            assert_holds(layout, expected[None])


def test_block_sparse_is_an_immutable_pytree():
    layout = Layout.from_mask(MASK[0], 16, shape=(20, 40))
    x = jbs.BlockSparse(jnp.ones((5, 3, 16, 16), jnp.bfloat16), layout)
    assert (x.shape, x.ndim, x.dtype) == ((5, 20, 40), 3, jnp.bfloat16)
    assert [leaf is x.blocks for leaf in jax.tree.leaves(x)] == [True]
    assert repr(x) == "BlockSparse(bfloat16[5, 20, 40], block=(16, 16), nnz=3)"
    assert pickle.loads(pickle.dumps(x)).layout == layout
    with pytest.raises(AttributeError):
        x.blocks = None
    dynamic = jbs.BlockSparse(x.blocks, layout.with_capacity(3))
    assert dynamic.layout.batch_shape == (5,)
    assert "None" in repr(jax.tree.map(lambda leaf: None, dynamic))
    assert (
        repr(jax.eval_shape(lambda: dynamic)) == "BlockSparse(bfloat16[5, 20, 40], block=(16, 16), capacity=3, dynamic)"
    )


@pytest.mark.quick(capacity=0, shape=(1, 70016))
@pytest.mark.once
@pytest.mark.parametrize("shape", [(3, 150, 161), (70_000, 1), (1, 70_016)])
@pytest.mark.parametrize("capacity", [0, 500, 24_000])
def test_large_traced_masks(rng, shape, capacity):
    mask = rng.random(shape) < 0.3
    mask[..., -1, -40:] = True
    layout = jax.jit(lambda mask: jbs.Layout.from_mask(mask, 16, capacity=capacity))(mask)
    cells = mask.reshape((*shape[:-2], -1))
    kept = (cells & (cells.cumsum(-1) <= capacity)).reshape(shape)
    expected = jbs.Layout.from_mask(kept, 16, capacity=capacity)
    np.testing.assert_array_equal(layout.overflowed, cells.sum(-1) > capacity)
    for actual, wanted in zip(layout.tables[:-1], expected.tables[:-1], strict=True):
        np.testing.assert_array_equal(actual, wanted)
