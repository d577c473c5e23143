"""Attention's masks, shapes and dtypes, in values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jbs
from jbs import masks
from tests.attention.checks import check_attention, check_rounded, tokens
from tests.attention.reference import dense_attention
from tests.masks.reference import COMBINED, KINDS, RandomMasks, name_of, recipes
from tests.support.reference import Input, Pattern, assert_close


@pytest.mark.quick(recipe=("causal", "&", "documents"))
@pytest.mark.quick(recipe=(("window", "|", "blocks"), "&", "lengths"))
@pytest.mark.interpret(recipe="array")
@pytest.mark.interpret(recipe="causal")
@pytest.mark.parametrize("recipe", KINDS + COMBINED, ids=name_of)
def test_mask(rng, recipe):
    shape, offset = (70, 100), np.array([30, -5], np.int32)
    mask, visible = RandomMasks(rng, shape, (2,), 2, offset)(recipe)
    # With one flagged key, most queries see it alone. Each adds 0 to its gradient, but with a rounding error.
    looseness = 4 if recipe == "tokens" else 2
    check_attention(tokens(rng, shape, batch=(2,)), mask, visible, q_offset=offset, looseness=looseness)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["static_mod", ("blocks", "&", "static_mod"), ("window", "|", ("~", "static_mod"))], ids=name_of
)
def test_a_mask_function_that_is_planned_while_compiling(rng, recipe):
    check_attention(tokens(rng, (128, 192)), *RandomMasks(rng, (128, 192))(recipe))


@pytest.mark.quick(architecture=90, recipe="window")
@pytest.mark.parametrize(
    "recipe", ["causal", "window", ("causal", "&", "documents"), ("window", "|", "tokens")], ids=name_of
)
def test_full_and_partial_tiles_of_the_largest_size(rng, architecture, recipe):
    shape = (384, 384)
    check_attention(tokens(rng, shape, (1, 1), (128, 128), dtype="bfloat16"), *RandomMasks(rng, shape)(recipe))


@pytest.mark.quick(dynamic=False, block=(32, 128))
@pytest.mark.interpret(dynamic=True, block=64)
@pytest.mark.parametrize("block", [16, 64, 128, 256, (32, 128)], ids=str)
def test_layout_of_whole_blocks(rng, block, dynamic):
    shape = tuple(2 * size for size in np.broadcast_to(block, 2).tolist())
    pattern = Pattern.random(rng, (2, *shape), block, dynamic=dynamic)
    check_attention(tokens(rng, shape, (2, 2), (64, 64), dtype="float16"), pattern.layout, pattern.entries)


@pytest.mark.slow
def test_a_layout_for_each_key_head(rng, dynamic):
    pattern = Pattern.random(rng, (2, 2, 40, 48), dynamic=dynamic)
    check_attention(tokens(rng, (40, 48), (4, 2), batch=(2,)), pattern.layout, pattern.entries.repeat(2, 1))


@pytest.mark.thorough
@pytest.mark.quick(shape=(40,))
@pytest.mark.interpret(shape=(40,))
@pytest.mark.interpret(shape=(2, 1, 24, 1))
@pytest.mark.parametrize("shape", [(), (1, 1), (40,), (24, 1), (2, 1, 40), (2, 1, 24, 1)], ids=str)
def test_a_boolean_array_broadcasts(rng, shape):
    visible = np.asarray(rng.random(shape) < 0.7)
    check_attention(tokens(rng, (24, 40), batch=(2,)), visible, visible)


@pytest.mark.quick(architecture=90, sizes=(576, 512))
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((1, 1), "float32"),
        ((3, 17), "bfloat16"),
        ((80, 24), "bfloat16"),
        ((192, 128), "float16"),
        ((256, 256), "bfloat16"),
        ((256, 255), "float32"),
        ((257, 40), "float16"),
        ((96, 300), "float32"),
        ((512, 512), "float32"),
        ((576, 512), "bfloat16"),
    ],
    ids=str,
)
def test_head_sizes(rng, architecture, sizes, dtype):
    check_attention(tokens(rng, (130, 140), (1, 1), sizes, dtype=dtype), *RandomMasks(rng, (130, 140))("causal"))


@pytest.mark.quick(queries=70, heads=(6, 2))
@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (6, 2), (5, 1)], ids=str)
@pytest.mark.parametrize("queries", [3, 70])
def test_grouped_heads(rng, heads, queries):
    check_attention(tokens(rng, (queries, 50), heads, dtype="float16"), *RandomMasks(rng, (queries, 50))("lengths"))


@pytest.mark.quick(dtype="float32")
@pytest.mark.interpret(dtype="float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_decoding_splits_the_keys(rng, dtype):
    offset = np.array([1099, 300, -1], np.int32)
    visible = np.arange(1100) <= offset[:, None, None, None]
    qkv = tokens(rng, (1, 1100), (4, 1), batch=(3,), dtype=dtype)
    check_attention(qkv, masks.causal(), visible, q_offset=offset, learned={"sinks": Input.random(rng, (4,))})


@pytest.mark.slow
@pytest.mark.once
def test_the_tolerance_sees_an_error_in_the_last_rows(rng):
    """Under a causal mask they are many times smaller than the first."""
    qkv, factors = tokens(rng, (2048, 2048), (1, 1), dtype="bfloat16"), np.where(np.arange(2048) < 1920, 1, 1.15)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_rounded(
            lambda *x: jbs.attention(*x, is_causal=True) * factors[:, None, None].astype(jnp.bfloat16),
            lambda *x: dense_attention(*x, np.tri(2048, dtype=bool))[0],
            *qkv,
        )


def test_many_queries_on_few_keys(rng):
    check_attention(tokens(rng, (600, 3), dtype="bfloat16"))


@pytest.mark.quick(batches=((), (2,), (2,)))
@pytest.mark.interpret(batches=((), (2,), (2,)))
@pytest.mark.parametrize("batches", [((2,), (), ()), ((), (2,), (2,)), ((2, 1), (3,), (1,)), ((), (), (2,))], ids=str)
def test_batch_axes_broadcast(rng, batches):
    qkv = [tokens(rng, (20, 36), batch=batch)[which] for which, batch in enumerate(batches)]
    check_attention(qkv, *RandomMasks(rng, (20, 36))("window"))


@pytest.mark.slow
def test_only_the_mask_has_a_batch(rng):
    check_attention(tokens(rng, (40, 40), batch=(1,)), *RandomMasks(rng, (40, 40), (3,))("documents"))


@pytest.mark.parametrize(("batch", "shape"), [((), (0, 5)), ((), (5, 0)), ((0,), (5, 5))], ids=str)
def test_nothing_to_attend_to(rng, batch, shape):
    check_attention(tokens(rng, shape, batch=batch), *RandomMasks(rng, shape, batch)(("causal", "&", "lengths")))


@pytest.mark.thorough
@pytest.mark.quick(dynamic=False)
@pytest.mark.interpret(dynamic=False)
def test_an_empty_layout(rng, dynamic):
    pattern = Pattern.random(rng, (40, 40), density=0, dynamic=dynamic)
    check_attention(tokens(rng, (40, 40)), pattern.layout, False)
    check_attention(tokens(rng, (40, 40)), pattern.layout | masks.window(0), np.eye(40, dtype=bool))


def test_it_agrees_with_jax(rng):
    q, k, v = (x.operand for x in tokens(rng, (40, 56), (4, 2), batch=(2,)))
    bias, visible = rng.normal(size=(1, 4, 40, 56)).astype("f"), rng.random((2, 1, 40, 56)) < 0.9
    q_lengths, kv_lengths = np.array([40, 33], np.int32), np.array([56, 35], np.int32)
    shared = {"bias": bias, "scale": 0.3, "is_causal": True}
    visible[..., np.arange(40), np.arange(40)] = True  # Where a query sees nothing, JAX averages the values.
    with jax.numpy_rank_promotion("allow"):
        expected = jax.nn.dot_product_attention(
            q,
            k,
            v,
            mask=visible,
            local_window_size=(9, 2),
            query_seq_lengths=q_lengths,
            key_value_seq_lengths=kv_lengths,
            **shared,
        )
    mask = masks.window(9, 2) & visible & masks.lengths(q_lengths, kv_lengths)
    assert_close(jbs.attention(q, k, v, mask, **shared), np.asarray(expected, np.float64))


def test_the_same_inputs_give_the_same_bits(rng):
    q, k, v = (x.operand for x in tokens(rng, (150, 150), (4, 1), dtype="bfloat16"))
    table = Input.random(rng, (4, 9, 16)).operand

    def loss(q, k, v, table):
        relative = jbs.Relative(table, np.arange(150), np.arange(150), -4, 4)
        return jnp.square(jbs.attention(q, k, v, is_causal=True, relative=relative).astype("f")).sum()

    step = jax.jit(jax.value_and_grad(loss, range(4)))
    jax.tree.map(np.testing.assert_array_equal, step(q, k, v, table), step(q, k, v, table))


@pytest.mark.slow
@pytest.mark.parametrize("heads", [(1, 1), (2, 2), (3, 1)], ids=str)
@settings(max_examples=4)
@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 140)),
    sizes=st.tuples(*[st.integers(2, 40)] * 2),
    recipe=recipes(3),
    q_offset=st.integers(-10, 60),
    seed=st.integers(0, 99),
)
def test_random_attention(shape, heads, sizes, recipe, q_offset, seed):
    rng = np.random.default_rng(seed)
    mask, visible = RandomMasks(rng, shape, (), heads[0], q_offset)(recipe)
    check_attention(tokens(rng, shape, heads, sizes), mask, visible, q_offset=q_offset)
