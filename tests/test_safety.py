"""Layouts that have overflowed give NaN, and tables of garbage stay inside their buffers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import Pattern, portable

import jbs
from jbs.backends.device import Device, assume

ONES = np.ones((2, 40, 40), np.float32)
BAND = jbs.layouts.banded((40, 40), 16, 1, 0)

OPERATIONS = {
    "to_sparse": lambda x, dense: jbs.to_sparse(dense, x.layout),
    "to_dense": lambda x, dense: jbs.to_dense(x),
    "transpose": lambda x, dense: x.mT,
    "softmax": lambda x, dense: jbs.softmax(x, where=jbs.masks.causal()),
    "exp": lambda x, dense: jbs.exp(x),
    "sparse @ dense": lambda x, dense: x @ dense,
    "dense @ sparse": lambda x, dense: dense @ x,
    "dense @ dense -> sparse": lambda x, dense: jbs.matmul(dense, dense, out_layout=x.layout),
    "sparse @ dense -> sparse": lambda x, dense: jbs.matmul(x, dense, out_layout=BAND),
    "sparse @ sparse": lambda x, dense: x @ jbs.to_sparse(dense, BAND),
    "sparse + sparse": lambda x, dense: x + jbs.to_sparse(dense, BAND),
    "sparse * sparse": lambda x, dense: x * jbs.to_sparse(dense, BAND),
    "sparse * row": lambda x, dense: x * dense[:, :1],
    "row_sum": lambda x, dense: jbs.row_sum(x),
    "row_max": lambda x, dense: jbs.row_max(x),
    "row_add": lambda x, dense: jbs.row_add(x, dense[:, 0]),
    "relayout": lambda x, dense: jbs.relayout(x, BAND.with_block(32)),
    "split": lambda x, dense: jbs.split(x, 2),
    "tile": lambda x, dense: jbs.tile(x, (2, 1)),
    "gather": lambda x, dense: jbs.gather(x, columns(BAND), -1),
    "scatter": lambda x, dense: jbs.scatter(x, columns(x.layout), -1, BAND),
}


def columns(layout):
    return jbs.BlockSparse(jnp.ones((2, layout.capacity, 16, 16), jnp.int32), layout)


def run(name, layout):
    """The result, and the gradients of a sparse and a dense input."""

    def fn(blocks, dense):
        result = OPERATIONS[name](jbs.BlockSparse(blocks, layout), dense)
        return getattr(result, "blocks", result)

    result, pullback = jax.vjp(fn, jnp.ones((2, layout.capacity, 16, 16)), jnp.asarray(ONES))
    return result, *pullback(jnp.ones_like(result))


@pytest.mark.parametrize("name", OPERATIONS)
def test_overflow_gives_nan_in_that_matrix_alone(name):
    masks = np.stack([np.ones((3, 3), bool), np.eye(3, dtype=bool)])
    layout = jax.jit(lambda masks: jbs.Layout.from_mask(masks, 16, shape=(40, 40), capacity=4))(masks)
    np.testing.assert_array_equal(layout.overflowed, [True, False])
    result, d_blocks, d_dense = map(np.asarray, jax.jit(run, static_argnums=0)(name, layout))
    assert np.isnan(result[0]).all()
    assert all(np.isfinite(array[1]).all() for array in (result, d_blocks, d_dense))
    if d_blocks[1].any():
        assert np.isnan(d_blocks[0]).all()
    if d_dense[1].any():
        assert np.isnan(d_dense[0][d_dense[1] != 0]).all()


def check_garbage(rng, step, *layouts):
    """Spoils the tables of the first of two matrices, and compares the second one's results."""
    garbage = np.array([-(2**31), -7, -1, 0, 1, 2, 3, 5, 11, 1000, 2**31 - 1], np.int32)
    expected = step(*layouts)
    for _ in range(3):
        spoiled = jax.tree.map(lambda table: table.at[0].set(rng.choice(garbage, table.shape[1:])), layouts)
        for actual, wanted in zip(step(*spoiled), expected, strict=True):
            np.testing.assert_array_equal(actual[1], wanted[1])


@pytest.mark.parametrize("name", OPERATIONS)
def test_garbage_in_one_matrix_tables_harms_no_other(rng, name):
    check_garbage(rng, jax.jit(lambda layout: run(name, layout)), Pattern.random(rng, (2, 40, 40), dynamic=True).layout)


@pytest.mark.parametrize(
    ("block", "sizes"),
    [(16, (16, 160, 48)), pytest.param(128, (384, 256, 1024), marks=pytest.mark.large)],
    ids=["twins", "strips"],
)
def test_garbage_in_the_kernels_for_large_products(rng, block, sizes):
    shapes = [(2, *sizes[:2]), (2, *sizes[1:]), (2, *sizes[::2])]

    @jax.jit
    def step(*layouts):
        a, b = (jbs.BlockSparse(jnp.ones((2, x.capacity, block, block), jnp.bfloat16), x) for x in layouts[:2])
        return [jbs.matmul(a, b, out_layout=layouts[2]).blocks if block == 16 else a @ jbs.to_dense(b)]

    with assume(Device(90, multiprocessors=1)), portable():
        check_garbage(rng, step, *(Pattern.random(rng, shape, block, 0.9, dynamic=True).layout for shape in shapes))


def index_of(x):
    return columns(x.layout)


MOVES = {
    "to_sparse": lambda x: jbs.to_sparse(ONES.astype(x.dtype), x.layout),
    "to_dense": jbs.to_dense,
    "transpose": jbs.transpose,
    "relayout": lambda x: jbs.relayout(x, BAND),
    "tile": lambda x: jbs.tile(x, (2, 1)),
    "map": lambda x: x.map(jnp.zeros_like),
    "gather": lambda x: jbs.gather(x, columns(BAND), -1),
    "scatter": lambda x: jbs.scatter(x, index_of(x), -1, BAND, reduce="set"),
}
SUMS = {
    "scatter's sum": lambda x: jbs.scatter(x, index_of(x), -1, BAND),
    "add_stored": lambda x: jbs.add_stored(x, ONES.astype(x.dtype)),
    "sum": lambda x: x + x,
}
SENTINELS = {"int32": -(2**31), "uint8": 255, "int4": -8, "bool": True}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "int32") for name in MOVES | SUMS]
    + [(name, dtype) for name in ("to_dense", "relayout", "gather", "scatter") for dtype in ("uint8", "int4", "bool")],
)
def test_overflow_gives_a_sentinel_where_there_is_no_nan(name, dtype):
    @jax.jit
    def result(masks):
        layout = jbs.Layout.from_mask(masks, 16, shape=(40, 40), capacity=4)
        return jax.tree.leaves((MOVES | SUMS)[name](jbs.BlockSparse(jnp.zeros((2, 4, 16, 16), dtype), layout)))[0]

    lost, whole = np.asarray(result(np.stack([np.ones((3, 3), bool), np.eye(3, dtype=bool)]))).astype(np.int64)
    assert (lost == SENTINELS[dtype]).all()
    assert np.isin(whole, [0, 1]).all() and not whole.all()
