"""Arguments and results that are slices of other arrays.

On a GPU, XLA offers a kernel those of a multiple of 256 bytes in place. These start at no multiple of 16 bytes.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jbs
from tests.support.reference import Input, Pattern, check

FULL = Pattern(np.ones((1, 1), bool), (16, 16), (16, 15))
ROWS = {
    "rows": lambda x: x[1:],
    "part of a vector": lambda x: x.ravel()[1 : 1 + 64 * 16].reshape(64, 16),
    "part of a row": lambda x: x.reshape(1, -1)[:, 3:67],
}


def entropy(x):
    return -(jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum(-1)


@pytest.mark.parametrize("cut", ROWS.values(), ids=ROWS)
def test_an_argument(rng, cut):
    check(lambda x: jbs.entropy_from_logits(cut(x)), lambda x: entropy(cut(x)), Input.random(rng, (65, 33)))


def test_indices(rng):
    indices, table = rng.integers(9, size=65, dtype="i"), rng.integers(9, size=(9, 4)).astype("f")
    pooled = jax.jit(lambda indices: jbs.embedding_bag(table, indices[1:], np.array([0, 64])))(indices)
    np.testing.assert_array_equal(pooled, table[indices[1:]].sum(0, keepdims=True))


def test_a_result(rng):
    inputs = Input.random(rng, (65, 15)), Input.random(rng, (64, 16)), Input.random(rng, (16, 15), FULL)

    def fn(out, x, w):
        return out.at[1:].set(x @ w)

    check(fn, fn, *inputs)


def test_both_in_a_loop(rng):
    def fn(x, w):
        def step(i, out):
            return jax.lax.dynamic_update_slice_in_dim(out, jax.lax.dynamic_slice_in_dim(x, i, 64) @ w, i, 0)

        return jax.lax.fori_loop(0, 3, step, jnp.zeros((66, 16), x.dtype))

    check(fn, fn, Input.random(rng, (66, 15)), Input.random(rng, (15, 16), FULL.T))


@pytest.mark.large
def test_large_parameters_from_ravel_pytree(rng):
    unravel = ravel_pytree((jnp.zeros(3, "f"), jnp.zeros((16, 2**16), "f")))[1]

    def reference(x):
        return entropy(x[3:].reshape(16, -1))

    check(lambda x: jbs.entropy_from_logits(unravel(x)[1]), reference, Input.random(rng, (3 + 2**20,)))


@pytest.mark.gpu
def test_one_of_a_stack_of_large_arrays_is_not_copied():
    stack = jax.ShapeDtypeStruct((2, 1024, 4096), jnp.float32)
    with jbs.use_backend("triton"):
        compiled = jax.jit(lambda x: jbs.entropy_from_logits(x[1])).lower(stack).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
