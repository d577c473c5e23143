"""tile, repeat, split, merge, relayout and with_block."""

import dataclasses

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.rearrange.reference import dense_merge, dense_split
from tests.support.reference import Input, Pattern, check


def sparse_input(rng, shape, block=16, dynamic=False, shared=0, dtype="float32", density=0.6):
    """The first `shared` batch axes have one pattern."""
    return Input.random(rng, shape, Pattern.random(rng, shape[shared:], block, density, dynamic), dtype)


def check_move(fn, reference, x, block=None):
    """The result must store exactly the blocks that the moved entries touch."""
    moved = np.asarray(jax.jit(reference)(np.broadcast_to(x.pattern.entries, x.values.shape)))
    check(fn, reference, x, out=Pattern.covering(moved, block or x.pattern.block))


@pytest.mark.quick(dynamic=False, reps=7)
@pytest.mark.parametrize(
    ("shape", "block", "shared", "reps"),
    [
        ((32, 48), 16, 0, (2, 3)),
        ((2, 40, 24), 16, 0, (2, 2, 3)),
        ((3, 48, 32), (32, 16), 1, (2, 1, 3, 1)),
        ((3, 5), 16, 0, 7),
    ],
)
def test_tile(rng, dynamic, shape, block, shared, reps):
    x = sparse_input(rng, shape, block, dynamic, shared, density=0.7)
    check_move(lambda x: jbs.tile(x, reps), lambda x: jnp.tile(x, reps), x)


@pytest.mark.quick(dynamic=False, axis=1)
@pytest.mark.quick(dynamic=False, axis=-1)
@pytest.mark.interpret(dynamic=False, axis=-1)
@pytest.mark.parametrize(("repeats", "axis"), [(2, 0), (3, -2), (2, -1), (19, 3), (3, 1)])
def test_repeat(rng, dynamic, repeats, axis):
    x = sparse_input(rng, (2, 2, 40, 20), (32, 16), dynamic, shared=1)
    check_move(lambda x: jbs.repeat(x, repeats, axis), lambda x: jnp.repeat(x, repeats, axis), x)


@pytest.mark.quick(dynamic=False, size=60, axis=-1)
@pytest.mark.parametrize("axis", [-2, -1])
@pytest.mark.parametrize(("size", "parts", "shared"), [(64, 2, 1), (60, 3, 0), (36, 12, 0)])
def test_split_and_merge(rng, dynamic, size, parts, shared, axis):
    x = sparse_input(rng, (2, size, size), (16, 32), dynamic, shared)
    check_move(lambda x: jbs.split(x, parts, axis), lambda x: dense_split(x, parts, axis), x)
    shape = jax.eval_shape(lambda x: dense_split(x, parts, axis), x.values).shape
    pieces = sparse_input(rng, shape, (16, 32), dynamic, 2 * shared)
    check_move(lambda x: jbs.merge(x, axis), lambda x: dense_merge(x, axis), pieces)


def test_a_positive_axis_means_the_same_to_split_and_merge(rng):
    x = sparse_input(rng, (2, 32, 64)).operand
    for axis in (1, 2):
        back = jbs.merge(jbs.split(x, 2, axis), axis)
        assert back.layout == x.layout
        np.testing.assert_array_equal(jbs.to_dense(back), jbs.to_dense(x))


@pytest.mark.quick(dynamic=True, old=16, new=16)
@pytest.mark.parametrize(("old", "new"), [(16, 16), (16, 64), (64, 16), ((16, 64), (32, 16))])
def test_relayout(rng, dynamic, old, new):
    x, out = sparse_input(rng, (2, 70, 90), old, dynamic), Pattern.random(rng, (3, 1, 70, 90), new, 0.7, not dynamic)
    check(lambda x: jbs.relayout(x, out.layout), lambda x: jnp.broadcast_to(x, (3, 2, 70, 90)), x, out=out)
    if old != new:
        check_move(lambda x: jbs.relayout(x, x.layout.with_block(new)), lambda x: x, x, new)


@pytest.mark.quick(dynamic=False, batch=(6,))
@pytest.mark.parametrize("batch", [(), (6,)])
def test_out_layout(rng, dynamic, batch):
    x = sparse_input(rng, (2, 32, 24), dynamic=dynamic)
    tiled, repeated = (Pattern.random(rng, (*batch, 32, size), (16, 32), 0.7, dynamic) for size in (48, 24))
    check(lambda x: jbs.tile(x, (3, 1, 2), out_layout=tiled.layout), lambda x: jnp.tile(x, (3, 1, 2)), x, out=tiled)
    check(lambda x: jbs.repeat(x, 3, 0, out_layout=repeated.layout), lambda x: jnp.repeat(x, 3, 0), x, out=repeated)


@pytest.mark.quick(dynamic=False)
@pytest.mark.interpret(dynamic=False)
def test_layouts_too_sparse_for_a_table_of_all_blocks(rng, dynamic):
    pattern = Pattern.random(rng, (2, 480, 480), density=0.005, dynamic=dynamic)
    x = Input.random(rng, (2, 480, 480), pattern)
    check_move(lambda x: jbs.split(x, 4), lambda x: dense_split(x, 4, -1), x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.large
def test_copies_are_summed_in_float32(dtype):
    x = jbs.from_dense(jnp.ones((16, 16), dtype), 16)
    tiled, pullback = jax.vjp(lambda x: jbs.tile(x, (300, 1, 1)), x)
    first_is_large = jnp.ones_like(tiled.blocks).at[0].set(2048)
    gradient = pullback(jbs.BlockSparse(first_is_large, tiled.layout))[0].blocks
    np.testing.assert_array_equal(gradient, np.full((1, 16, 16), 2048 + 299, jnp.dtype(dtype)))


@pytest.mark.quick(dtype="uint8")
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "complex64", "float8_e4m3fn"])
def test_any_dtype(rng, dtype):
    dense = rng.integers(0, 9, (24, 32)).astype(jnp.dtype(dtype))
    moved = jax.jit(lambda x: jbs.to_dense(jbs.split(jbs.tile(x, (2, 1)), 2)))(jbs.from_dense(dense, 16))
    np.testing.assert_array_equal(moved, np.stack(np.split(np.tile(dense, (2, 1)), 2, -1)), strict=True)


@pytest.mark.quick(dynamic=False)
def test_nothing_to_move(rng, dynamic):
    x = sparse_input(rng, (2, 20, 32), dynamic=dynamic)
    for reps in [(0, 1, 1), (0, 2), (1, 0)]:
        check_move(lambda x, reps=reps: jbs.tile(x, reps), lambda x, reps=reps: jnp.tile(x, reps), x)
    check_move(lambda x: jbs.repeat(x, 0, -1), lambda x: jnp.repeat(x, 0, -1), x)
    empty = dataclasses.replace(x, pattern=x.pattern.with_mask(np.zeros((2, 2), bool)))
    check(lambda empty: jbs.relayout(empty, x.pattern.layout), lambda x: x, empty, out=x.pattern)
    assert jbs.merge(jbs.tile(x.operand, (0, 1, 1))).shape == (20, 0)
    assert jbs.split(jbs.tile(x.operand, 0), 3).shape == (2, 3, 20, 0)


@pytest.mark.slow
@pytest.mark.once
def test_dynamic_capacities():
    layout = jbs.layouts.banded((128, 128), 32, 0, 0).with_capacity(5)
    x = jbs.to_sparse(jnp.ones((128, 128)), layout)
    assert [layout.with_block(block).capacity for block in (16, 64, (16, 64))] == [20, 4, 10]
    assert [y.layout.capacity for y in (jbs.tile(x, (2, 3)), jbs.repeat(x, 2, 0), jbs.split(x, 4))] == [30, 10, 4]
    assert jbs.merge(jbs.split(x, 2)).layout.capacity == 10


@pytest.mark.once
def test_cost_follows_the_stored_blocks():
    """The grid has 2^40 cells."""
    size = 2**24
    layout = jbs.layouts.random(jax.random.key(0), (size, size), 16, 3 / 2**40)
    x = jbs.BlockSparse(jnp.ones((3, 16, 16)), layout)
    moved = jbs.merge(jbs.split(jbs.tile(jbs.relayout(x, layout.with_block(32)), (1, 2)), 4))
    assert (moved.layout.nnz, moved.blocks.sum()) == (6, 6 * 256)


@pytest.mark.slow
@hypothesis.given(
    st.integers(0, 2**32 - 1),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.tuples(st.sampled_from([16, 32]), st.sampled_from([16, 32])),
    st.integers(1, 3),
    st.sampled_from([-2, -1]),
    st.booleans(),
)
def test_splitting_tiles_gives_copies(seed, shape, block, count, axis, dynamic):
    x = sparse_input(np.random.default_rng(seed), shape, block, dynamic)
    reps = (count, 1) if axis == -2 else (1, count)
    copies = jax.jit(lambda x: jbs.to_dense(jbs.split(jbs.tile(x, reps), count, axis)))(x.operand)
    np.testing.assert_array_equal(copies, np.stack([np.where(x.pattern.entries, x.values, 0)] * count))
