"""Checks that an overflowed layout gives NaN, and that garbage in a layout leads no kernel outside its buffers."""

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from tests.support.reference import Pattern

ONES = np.ones((2, 40, 40), np.float32)
BAND = jbs.layouts.banded((40, 40), 16, 1, 0)


def columns(layout):
    return jbs.BlockSparse(jnp.ones((2, layout.capacity, 16, 16), jnp.int32), layout)


def run(operation, layout):
    """The result, and the gradients of a sparse and a dense input."""

    def fn(blocks, dense):
        result = operation(jbs.BlockSparse(blocks, layout), dense)
        return getattr(result, "blocks", result)

    result, pullback = jax.vjp(fn, jnp.ones((2, layout.capacity, 16, 16)), jnp.asarray(ONES))
    return result, *pullback(jnp.ones_like(result))


def check_garbage_layout(rng, operation):
    """`check_garbage` for an operation such as `check_overflow` takes."""
    layout = Pattern.random(rng, (2, 40, 40), dynamic=True).layout
    check_garbage(rng, jax.jit(lambda layout: run(operation, layout)), layout)


def check_overflow(operation):
    """`operation` takes a sparse and a dense batch of two matrices. The first one's layout has overflowed."""
    masks = np.stack([np.ones((3, 3), bool), np.eye(3, dtype=bool)])
    layout = jax.jit(lambda masks: jbs.Layout.from_mask(masks, 16, shape=(40, 40), capacity=4))(masks)
    np.testing.assert_array_equal(layout.overflowed, [True, False])
    result, d_blocks, d_dense = map(np.asarray, jax.jit(run, static_argnums=0)(operation, layout))
    assert np.isnan(result[0]).all()
    assert all(np.isfinite(array[1]).all() for array in (result, d_blocks, d_dense))
    if d_blocks[1].any():
        assert np.isnan(d_blocks[0]).all()
    if d_dense[1].any():
        assert np.isnan(d_dense[0][d_dense[1] != 0]).all()


def check_garbage(rng, step, *layouts):
    """Spoils the tables of the first of two matrices, and compares the second one's results."""
    garbage = np.array([-(2**31), -7, -1, 0, 1, 2, 3, 5, 11, 1000, 2**31 - 1], np.int32)

    def spoil(table):
        return np.stack([rng.choice(garbage, table.shape[1:]), np.asarray(table)[1]])

    expected = jax.device_get(step(*layouts))
    for _ in range(3):
        for actual, wanted in zip(jax.device_get(step(*jax.tree.map(spoil, layouts))), expected, strict=True):
            np.testing.assert_array_equal(actual[1], wanted[1])


SENTINELS = {"int32": -(2**31), "uint8": 255, "int4": -8, "bool": True}


def check_sentinel(operation, dtype):
    """`operation` takes a sparse batch of two matrices, in a dtype that has no NaN to mark an overflow with."""

    @jax.jit
    def result(masks):
        layout = jbs.Layout.from_mask(masks, 16, shape=(40, 40), capacity=4)
        return jax.tree.leaves(operation(jbs.BlockSparse(jnp.zeros((2, 4, 16, 16), dtype), layout)))[0]

    lost, whole = np.asarray(result(np.stack([np.ones((3, 3), bool), np.eye(3, dtype=bool)]))).astype(np.int64)
    assert (lost == SENTINELS[dtype]).all()
    assert np.isin(whole, [0, 1]).all() and not whole.all()
