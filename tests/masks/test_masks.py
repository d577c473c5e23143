"""Masks on their own: as arrays, as layouts, and as the plans that backends follow."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jbs import masks
from jbs.masks import plan as plans
from jbs.masks.mask import as_mask, lower
from tests.masks.reference import COMBINED, KINDS, RandomMasks, by_block, name_of, recipes

pytestmark = pytest.mark.once


def assert_same(actual, expected):
    np.testing.assert_array_equal(*np.broadcast_arrays(np.asarray(actual), expected))


@pytest.mark.quick(recipe="head_blocks")
@pytest.mark.quick(recipe=(("function", "|", "window"), "&", "array"))
@pytest.mark.quick(recipe=(("causal", "&", "blocks"), "&", "dynamic_blocks"))
@pytest.mark.parametrize("recipe", KINDS + COMBINED[-4:], ids=name_of)
def test_to_dense_and_to_layout(rng, recipe):
    shape, offset = (70, 150), np.array([50, -9], np.int32)
    mask, dense = RandomMasks(rng, shape, (2,), 3, offset)(recipe)
    mask = as_mask("mask", mask)
    assert_same(mask.to_dense(shape, q_offset=offset), dense)
    layout = mask.to_layout(shape, (16, 32), q_offset=offset)
    assert layout.is_static
    assert_same(layout.to_mask(), by_block(dense, (16, 32), np.any, False))


@pytest.mark.slow
def test_only_batched_data_gets_a_head_axis():
    for ids, batch in ((np.arange(20), ()), (np.ones((3, 20), int), (3, 1))):
        assert masks.segments(ids).to_dense((20, 20)).shape == (*batch, 20, 20)
        assert masks.segments(ids).to_layout((20, 20), 16).batch_shape == batch


def test_to_layout_under_jit():
    build = jax.jit(lambda n: masks.prefix(n).to_layout((32, 64), 16, capacity=4))
    layout = build(np.array([17, 33], np.int32))
    assert_same(layout.overflowed[:, 0], [False, True])
    assert_same(layout.to_mask()[0], np.arange(4) < 2)


@pytest.mark.slow
def test_to_layout_of_a_million_tokens():
    assert masks.window(127).to_layout((2**20, 2**20), 128).nnz == 2 * 2**13 - 1


@pytest.mark.thorough
def test_a_function_too_large_to_evaluate_at_once():
    layout = masks.from_fn(lambda i, j: jnp.abs(i - j) < 16).to_layout((4096, 4100), 16)
    assert_same(layout.to_mask(), np.abs(np.arange(256)[:, None] - np.arange(257)) <= 1)


@dataclasses.dataclass
class Band:
    """A callable that changes, and has no hash."""

    reach: int

    def __call__(self, i, j):
        return jnp.abs(i - j) <= self.reach


@pytest.mark.quick(size=40)
@pytest.mark.parametrize("size", [40, 4096])
def test_a_function_is_asked_afresh(size):
    band = Band(0)

    def count(reach):
        band.reach = reach
        return (masks.from_fn(band) | masks.prefix(1)).to_dense((size, size))[0].sum()

    assert [count(1), count(2), jax.jit(count)(3), jax.jit(lambda n: count(n + 1))(3)] == [2, 3, 4, 5]


def test_too_many_terms_are_refused():
    with pytest.raises(ValueError, match="over 64 terms"):
        functools.reduce(operator.and_, [masks.causal() | masks.prefix(1)] * 40).to_dense((4, 4))


def visited_tiles(mask, shape, tile, transposed=False, q_offset=0):
    """How often the plan visits each tile, and which it takes to be full."""
    height, width = (-(-size // step) for size, step in zip(shape[:: -1 if transposed else 1], tile, strict=True))

    @jax.jit
    def counted(mask):
        plan = plans.build(lower(mask, shape, q_offset), tile, transposed)

        def hits(spans):
            if not plan.ends[..., spans, :].size:
                return np.zeros((height, width), int)
            rows, columns = plan.visits(spans).chunk(0, height * width + 1)
            return jnp.einsum("...nr,...nc->...rc", jax.nn.one_hot(rows, height), jax.nn.one_hot(columns, width))

        return hits(slice(None)), hits(slice(plan.masked, None)) > 0

    return map(np.asarray, counted(as_mask("mask", mask)))


def test_arbitrary_ids_skip_as_much_as_consecutive_ones(rng):
    ids = rng.integers(2**31, size=2048, dtype=np.int32).repeat(16)
    assert plans.build(lower(masks.segments(ids), (len(ids),) * 2), (16, 16)).ends[-1].sum() == 2048


@pytest.mark.quick(recipe="blocks")
@pytest.mark.parametrize(
    "recipe",
    ["causal", "window", "lengths", "blocks", "mod", "static_mod", ("~", "window"), ("causal", "&", "documents")],
    ids=name_of,
)
def test_empty_tiles_are_skipped_and_full_ones_are_not_masked(rng, recipe):
    mask, dense = RandomMasks(rng, (256, 256))(recipe)
    visits, is_full = visited_tiles(mask, (256, 256), (16, 16))
    assert_same(visits, by_block(dense, (16, 16), np.any, False))
    assert_same(is_full, by_block(dense, (16, 16), np.all, True))


@pytest.mark.slow
@given(
    shape=st.tuples(*[st.integers(1, 200)] * 2),
    tile=st.tuples(*[st.sampled_from([16, 32, 64])] * 2),
    recipe=recipes(4),
    transposed=st.booleans(),
    q_offset=st.integers(-20, 100),
    seed=st.integers(0, 99),
)
def test_a_plan_visits_what_is_visible_once(shape, tile, recipe, transposed, q_offset, seed):
    mask, dense = RandomMasks(np.random.default_rng(seed), shape, (2,), 2, q_offset)(recipe)
    dense = dense.mT if transposed else dense
    visits, is_full = visited_tiles(mask, shape, tile, transposed, q_offset)
    assert (visits <= 1).all()
    assert (visits >= by_block(dense, tile, np.any, False)).all()
    assert (is_full <= by_block(dense, tile, np.all, True)).all()


@pytest.mark.thorough
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("recipe", [*KINDS, *COMBINED[:2], ("key_padding", "&", "window")], ids=name_of)
def test_the_ranges_of_a_plans_rows(rng, recipe, is_traced):
    """The writers of Hopper's fused backward kernel find their turns by these, and would otherwise hang."""
    shape, tile, q_offset = (150, 211), (32, 16), jnp.array(-20) if is_traced else -20
    rule = lower(as_mask("mask", RandomMasks(rng, shape, (2,), 2, -20)(recipe)[0]), shape, q_offset)
    plan = plans.build(rule, tile, transposed=True)
    assert plans.is_one_range(rule, tile, transposed=True) == (plan.tile_list is None and len(rule.terms) == 1)
    if plans.is_one_range(rule, tile, transposed=True):
        table = (jnp if is_traced else np).concatenate([plan.ends, plan.shifts], -2).mT
        ranges = np.asarray(plans.row_ranges(table))
        np.testing.assert_array_equal(ranges[..., 2], np.maximum.accumulate(ranges[..., 1], -1))
        for row, (begin, end, _) in zip(
            np.asarray(table).reshape(-1, table.shape[-1]), ranges.reshape(-1, 3), strict=True
        ):
            ends, shifts = np.split(row, 2)
            assert sorted(np.arange(ends[-1]) + shifts.repeat(np.diff(ends, prepend=0))) == list(range(begin, end))


@pytest.mark.once
def test_an_and_of_1500_masks():
    mask = functools.reduce(operator.and_, map(masks.window, range(1500, 0, -1)))
    np.testing.assert_array_equal(jax.jit(lambda mask: mask.to_dense((4, 4)))(mask), masks.window(1).to_dense((4, 4)))
