"""`matmul` on layouts that have overflowed or hold garbage."""

import jax
import jax.numpy as jnp
import pytest

import jbs
from jbs.core.device import Device, assume
from tests.support.reference import Pattern, portable
from tests.support.safety import BAND, check_garbage, check_garbage_layout, check_overflow

OPERATIONS = {
    "sparse @ dense": lambda x, dense: x @ dense,
    "dense @ sparse": lambda x, dense: dense @ x,
    "dense @ dense -> sparse": lambda x, dense: jbs.matmul(dense, dense, out_layout=x.layout),
    "sparse @ dense -> sparse": lambda x, dense: jbs.matmul(x, dense, out_layout=BAND),
    "sparse @ sparse": lambda x, dense: x @ jbs.to_sparse(dense, BAND),
}


@pytest.mark.quick(name="sparse @ dense")
@pytest.mark.parametrize("name", OPERATIONS)
def test_overflow_gives_nan_in_that_matrix_alone(name):
    check_overflow(OPERATIONS[name])


@pytest.mark.quick(name="sparse @ dense")
@pytest.mark.parametrize("name", OPERATIONS)
def test_garbage_in_one_matrix_tables_harms_no_other(rng, name):
    check_garbage_layout(rng, OPERATIONS[name])


@pytest.mark.quick(block=16)
@pytest.mark.interpret
@pytest.mark.parametrize(
    ("block", "sizes"),
    [(16, (16, 160, 48)), pytest.param(128, (384, 256, 1024), marks=pytest.mark.large)],
    ids=["spgemm", "multi-tile"],
)
def test_garbage_in_the_kernels_for_large_products(rng, block, sizes):
    shapes = [(2, *sizes[:2]), (2, *sizes[1:]), (2, *sizes[::2])]

    @jax.jit
    def step(*layouts):
        a, b = (jbs.BlockSparse(jnp.ones((2, x.capacity, block, block), jnp.bfloat16), x) for x in layouts[:2])
        return [jbs.matmul(a, b, out_layout=layouts[2]).blocks if block == 16 else a @ jbs.to_dense(b)]

    with assume(Device(90, multiprocessors=1)), portable():
        check_garbage(rng, step, *(Pattern.random(rng, shape, block, 0.9, dynamic=True).layout for shape in shapes))
