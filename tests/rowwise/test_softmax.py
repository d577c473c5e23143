"""`softmax` over the stored entries of each row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbs
from tests.masks.reference import RandomMasks, name_of
from tests.rowwise.reference import dense_softmax
from tests.support.reference import Input, Pattern, assert_close, check


def check_softmax(rng, pattern, batch=(), causal=False, dtype="float32"):
    visible = pattern.entries & (np.tri(*pattern.shape, dtype=bool) | (not causal))
    x = Input.random(rng, batch + pattern.shape, pattern, dtype)
    x.values[np.broadcast_to(~visible, x.values.shape)] = np.nan
    where = jbs.masks.causal() if causal else None
    check(lambda x: jbs.softmax(x, where=where), lambda x: dense_softmax(x, visible), x, out=pattern)


@pytest.mark.quick(dynamic=True, dtype="float32", causal=True)
@pytest.mark.interpret(dynamic=True, dtype="float32", causal=True)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_softmax(rng, dynamic, causal, dtype):
    check_softmax(rng, Pattern.random(rng, (2, 56, 70), dynamic=dynamic), (2,), causal, dtype)


@pytest.mark.quick(block=(256, 16))
@pytest.mark.parametrize("block", [32, (16, 256), (256, 16), (64, 128)], ids=str)
def test_block_sizes(rng, block):
    check_softmax(rng, Pattern.random(rng, (70, 300), block, 0.8), causal=block == 32)


@pytest.mark.quick(dynamic=True, recipe=("causal", "&", "documents"))
@pytest.mark.parametrize(
    "recipe",
    ["array", ("causal", "&", "documents"), (("window", "|", "tokens"), "|", ("function", "&", "head_blocks"))],
    ids=name_of,
)
def test_any_mask(rng, dynamic, recipe):
    pattern = Pattern.random(rng, (2, 3, 56, 70), (32, 16), dynamic=dynamic)
    mask, dense = RandomMasks(rng, pattern.shape, (2,), 3)(recipe)
    x, visible = Input.random(rng, (2, 3, 56, 70), pattern), pattern.entries & dense
    x.values[~visible] = np.nan
    check(lambda x: jbs.softmax(x, where=mask), lambda x: dense_softmax(x, visible), x, out=pattern)


@pytest.mark.quick(dynamic=True)
def test_one_row_far_longer_than_the_rest(rng, dynamic):
    mask = np.eye(8, 12, dtype=bool)
    mask[1], mask[5] = True, False
    check_softmax(rng, Pattern(mask, (16, 32), (128, 380), 20 if dynamic else None))


def test_a_row_longer_than_the_registers_hold(rng):
    check_softmax(rng, Pattern.random(rng, (2, 12_000), (16, 256), 1))


@pytest.mark.quick(dynamic=True, shape=(20, 0))
@pytest.mark.parametrize("shape", [(0, 20), (20, 0), (0, 20, 20)], ids=str)
def test_nothing_to_normalise(rng, shape, dynamic):
    check_softmax(rng, Pattern.random(rng, shape, dynamic=dynamic), shape[:-2])


@pytest.mark.interpret
def test_extreme_scores_stay_in_their_rows():
    scores = np.zeros((16, 40), np.float32)
    scores[0], scores[1], scores[2, :32], scores[3, 39], scores[4, 0] = (
        -np.inf,
        np.finfo("f").min,
        -np.inf,
        3e38,
        np.nan,
    )
    expected = np.full((16, 40), 1 / 40)
    expected[0], expected[2], expected[3], expected[4] = 0, (np.arange(40) >= 32) / 8, np.arange(40) == 39, np.nan
    pattern = Pattern(np.ones((1, 3), bool), (16, 16), (16, 40))
    y, pullback = jax.vjp(jbs.softmax, pattern.sparse(scores))
    assert_close(y.blocks, pattern.pack(expected, 3, 0))
    gradient = np.asarray(jbs.to_dense(pullback(pattern.sparse(np.eye(16, 40, dtype="f")))[0]))
    assert (gradient[0] == 0).all()
    assert np.isfinite(np.delete(gradient, 4, 0)).all()


@pytest.mark.quick(causal=True)
@pytest.mark.parametrize("causal", [False, True])
def test_second_derivative(rng, causal):
    pattern = Pattern.random(rng, (40, 40), dynamic=causal)
    visible = pattern.entries & (np.tri(40, dtype=bool) | (not causal))

    def gradient(x):
        def loss(blocks):
            y = jbs.softmax(jbs.BlockSparse(blocks, x.layout), where=jbs.masks.causal() if causal else None)
            return (y.blocks**2).sum()

        return jbs.BlockSparse(jax.grad(loss)(x.blocks), x.layout)

    reference = jax.grad(lambda x: jnp.square(dense_softmax(x, visible)).sum())
    check(gradient, reference, Input.random(rng, (40, 40), pattern), out=pattern)


@pytest.mark.slow
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 200)),
    block=st.tuples(*[st.sampled_from([16, 32])] * 2),
    causal=st.booleans(),
    dynamic=st.booleans(),
    seed=st.integers(0, 99),
)
def test_random_softmax(shape, block, causal, dynamic, seed):
    rng = np.random.default_rng(seed)
    check_softmax(rng, Pattern.random(rng, shape, block, dynamic=dynamic), causal=causal)


@pytest.mark.slow
def test_a_mask_function_counts_the_batch_and_heads():
    x = jbs.to_sparse(jnp.zeros((2, 3, 16, 16)), jbs.Layout.full((16, 16), 16))
    weights = jbs.to_dense(jbs.softmax(x, where=jbs.masks.from_mod(lambda b, h, i, j: j == 3 * b + h)))
    assert_close(weights, np.broadcast_to(np.eye(6, 16).reshape(2, 3, 1, 16), weights.shape))


def test_the_maximum_of_negative_rows_over_two_blocks():
    scores = np.full((16, 32), -4, np.float32)
    scores[0], scores[0, 20], scores[1, 20] = np.finfo(np.float32).min, -0.0, -1
    y = np.asarray(jbs.to_dense(jbs.softmax(jbs.from_dense(scores, 16))))
    np.testing.assert_array_equal(y[0], np.arange(32) == 20)
    np.testing.assert_allclose(y[1, 20], 1 / (1 + 31 * np.exp(-3)), rtol=1e-5)
