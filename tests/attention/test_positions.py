"""`q_positions`, `kv_positions` and `merge_attention`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from jbs.masks import intervals
from jbs.masks import plan as plans
from jbs.masks.mask import lower
from tests.attention.checks import check_attention, check_rounded, check_with_nan, tokens
from tests.attention.reference import dense_attention
from tests.masks.reference import KINDS, RandomMasks, by_block, name_of, random_positions
from tests.support.reference import Input, assert_close

SHAPE = (70, 150)


@pytest.mark.quick(recipe=("window", "|", "prefix"), order="ring")
@pytest.mark.interpret(recipe=("~", "ranges"), order="shuffled")
@pytest.mark.parametrize("order", ["ring", "shuffled"])
@pytest.mark.parametrize("recipe", [*KINDS, ("window", "|", "prefix"), ("~", "ranges")], ids=name_of)
def test_masks_and_alibi_go_by_position(rng, recipe, order):
    """A query that sees only a few far keys gives one nearly all its weight, and that key's gradient cancels."""
    positions = random_positions(rng, SHAPE, (2,), order)
    mask, visible = RandomMasks(rng, SHAPE, (2,), 2, **positions)(recipe)
    learned = {"alibi_slopes": Input(np.float32([0.04, 0.02]))}
    check_attention(tokens(rng, SHAPE, batch=(2,)), mask, visible, learned=learned, looseness=8, **positions)


@pytest.mark.slow
@pytest.mark.parametrize("given", ["q_positions", "kv_positions"])
def test_the_positions_of_one_side(rng, given):
    options = {given: random_positions(rng, SHAPE, (), "ring")[given], "q_offset": 40 * (given == "kv_positions")}
    check_attention(tokens(rng, SHAPE), *RandomMasks(rng, SHAPE, **options)("window"), **options)


@pytest.mark.slow
def test_unused_slots_may_hold_nan(rng):
    positions = random_positions(rng, SHAPE, (), "shuffled")
    used = (positions["q_positions"][None, :, None] >= 0) & (positions["kv_positions"] >= 0)
    check_with_nan(tokens(rng, SHAPE), None, used, **positions)


@pytest.mark.thorough
def test_a_traced_offset_that_is_too_large(rng):
    q, kv = jnp.zeros((4, 1, 1, 8)), jnp.asarray(rng.normal(size=(4, 6, 1, 8)), jnp.float32)
    offsets, mask = (
        np.array([2**29, 2**29 + 1, 2**31 - 1, -(2**31)], np.int32),
        masks.from_mod(lambda b, h, i, j: i % 6 == j),
    )
    out = jax.jit(lambda offsets: jbs.attention(q, kv, kv, mask, q_offset=offsets))(offsets)
    np.testing.assert_allclose(out[0, 0], kv[0, 2**29 % 6], rtol=1e-6)
    assert jnp.isnan(out[1:]).all()


def test_positions_that_are_too_large():
    x, positions = jnp.ones((2, 2, 1, 8)), np.array([[0, 2**29 - 1], [0, 2**29]], np.int32)
    out = jax.jit(lambda positions: jbs.attention(x, x, x, is_causal=True, kv_positions=positions))(positions)
    assert jnp.isfinite(out[0]).all()
    assert jnp.isnan(out[1]).all()
    with pytest.raises(ValueError, match="kv_positions must be below"):
        jbs.attention(x, x, x, kv_positions=positions)
    with pytest.raises(ValueError, match="both place the queries"):
        jbs.attention(x, x, x, q_offset=1, q_positions=[0, 1])
    with pytest.raises(ValueError, match=r"q_positions must be \[..., 2\]"):
        jbs.attention(x, x, x, q_positions=[0, 1, 2])


@pytest.mark.once
@pytest.mark.quick(order="ring", tests_each_tile=True, transposed=True)
@pytest.mark.quick(order="ascending", tests_each_tile=False, transposed=True)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tests_each_tile", [False, True])
@pytest.mark.parametrize("order", ["ascending", "ring", "shuffled"])
def test_the_tiles_that_a_plan_visits(rng, monkeypatch, order, tests_each_tile, transposed):
    """A long sequence gets one range for each tile row, which is exact if its positions ascend."""
    monkeypatch.setattr(intervals, "_TILES_PER_TOKEN", 8 * tests_each_tile)
    shape, positions = (256, 256), random_positions(rng, (256, 256), (), order)
    mask = masks.window(70)
    dense = np.asarray(mask.to_dense(shape, **positions))
    dense = dense.T if transposed else dense
    plan = jax.jit(lambda: plans.build(lower(mask, shape, **positions), (16, 16), transposed)._replace(masked=None))()
    visits, is_full = np.zeros((2, 16, 16), int)
    for found, spans in ((visits, slice(None)), (is_full, slice(-1, None))):
        rows, columns = map(np.asarray, plan.visits(spans).chunk(0, 257))
        np.add.at(found, (rows[rows >= 0], columns[rows >= 0]), 1)
    touched, filled = by_block(dense, (16, 16), np.any, False), by_block(dense, (16, 16), np.all, True)
    assert (touched <= visits).all()
    assert visits.max() == 1
    assert (is_full <= filled).all()
    if order == "ascending" or (order == "ring" and tests_each_tile):
        assert visits.sum() <= touched.sum() + 16 * (order == "ring")  # One tile holds the ring's two ends.
        np.testing.assert_array_equal(is_full, filled)


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize("by", ["ranges", "positions"])
def test_memory_grows_with_the_tokens(by):
    def loss(q, i):
        options = {"mask": masks.window(99), "q_positions": i, "kv_positions": i}
        return jbs.attention(q, q, q, **(options if by == "positions" else {"mask": masks.ranges(i - 99, i + 1)})).sum()

    def memory(length):
        args = jax.ShapeDtypeStruct((length, 1, 4), "float32"), jax.ShapeDtypeStruct((length,), "int32")
        return jax.jit(jax.grad(loss)).lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert memory(2**22) < 17 * memory(2**18)


@pytest.mark.thorough
def test_merged_parts_equal_the_whole(rng):
    """The first queries see no key in the last part, and the very first sees none at all."""
    visible = np.tri(*SHAPE, -1, dtype=bool)

    def joined(out, lse):
        return out + jnp.where(lse == -jnp.inf, 7, lse)[..., None]

    def ours(q, k, v):
        parts = [
            jbs.attention(q, k[start:stop], v[start:stop], is_causal=True, q_offset=-1 - start, return_lse=True)
            for start, stop in ((0, 30), (30, 150))
        ]
        return joined(*jbs.merge_attention(*zip(*parts, strict=True)))

    check_rounded(ours, lambda *qkv: joined(*dense_attention(*qkv, visible)), *tokens(rng, SHAPE))


@pytest.mark.once
def test_merging_ignores_an_empty_part_and_checks_its_arguments():
    outs, lses = jnp.array([np.nan, 3], jnp.bfloat16).reshape(2, 1, 1, 1), jnp.array([-np.inf, 1e30]).reshape(2, 1, 1)
    out, lse = jbs.merge_attention(outs, lses)
    assert out.dtype == jnp.bfloat16
    assert_close(out, np.full((1, 1, 1), 3.0))
    assert_close(lse, np.full((1, 1), 1e30))
    for wrong in ((outs, lses[:1]), ([], []), (outs, lses[..., 0]), ([outs[0], outs], lses)):
        with pytest.raises(ValueError, match="must be"):
            jbs.merge_attention(*wrong)
