"""`top_keys` against a dense ranking. Small integers give exact scores, so ties must break as they do there."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jbs
from jbs import masks
from tests.selected import reference
from tests.selected.checks import normal, whole
from tests.selected.features import MASKS, SHAPE


def expected_keys(q, k, n, visible, *, q_offset=0, first=0, local=0, **scoring):
    """`visible` is `[..., T, S]`."""
    scores, is_eligible = reference.block_scores(q, k, visible, **scoring)
    positions = np.asarray(q_offset, np.int64)[..., None] + np.arange(q.shape[-3])
    is_kept = reference.always_kept(positions, scores.shape[-1], scoring.get("block", 1), first, local, is_eligible)
    return reference.best(scores, is_eligible, is_kept, n)


def check(q, k, n, visible=True, *, mask=None, is_causal=False, num_keys=None, **options):
    """`visible` is what `mask` stands for. Arrays among the options are traced."""
    shape = q.shape[-3], num_keys or (k if options.get("block", 1) == 1 else q).shape[-3]
    i, j = (
        np.asarray(options.get("q_offset", 0), np.int64)[..., None, None] + np.arange(shape[0])[:, None],
        np.arange(shape[1]),
    )
    traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray | np.generic)}
    select = functools.partial(jbs.top_keys, n=n, is_causal=is_causal, num_keys=num_keys, **options)
    actual = jax.jit(select)(q, k, mask=mask, **traced)
    expected = expected_keys(q, k, n, visible & ((j <= i) | (not is_causal)), **options)
    assert (actual.dtype, actual.shape) == (np.int32, expected.shape)
    np.testing.assert_array_equal(actual, expected)
    return np.asarray(actual)


def assert_nearly_best(indices, scores, is_eligible, is_kept, tolerance):
    """Rounding may swap blocks whose scores are close, but no block that is left out may be clearly better."""
    is_chosen, ranks = reference.listed(indices, 1, scores.shape[-1]), np.where(is_eligible, scores, -np.inf)
    ranks = np.where(is_kept, np.inf, ranks)
    np.testing.assert_array_equal(is_chosen.sum(-1), np.minimum((ranks > -np.inf).sum(-1), indices.shape[-1]))
    np.testing.assert_array_equal(is_chosen.sum(-1), (indices >= 0).sum(-1))
    assert (np.diff(indices.astype(np.uint32).astype(np.int64)) >= 0).all()
    assert (np.where(is_chosen, ranks, np.inf).min(-1) + tolerance >= np.where(is_chosen, -np.inf, ranks).max(-1)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "size", "dtype"),
    [((1, 1), 1, "float32"), ((6, 2), 41, "bfloat16"), ((16, 1), 256, "float16"), ((2, 2), 576, "float32")],
)
def test_plain_scores(rng, heads, size, dtype):
    check(whole(rng, 2, 21, heads[0], size, dtype=dtype), whole(rng, 2, 150, heads[1], size, dtype=dtype), 7)


@pytest.mark.interpret
def test_deepseeks_weighted_sum_of_rectified_heads(rng):
    q, k = whole(rng, 20, 4, 16, dtype="bfloat16"), whole(rng, 40, 1, 16, dtype="bfloat16")
    check(q, k, 8, is_causal=True, q_offset=3, relu=True, weights=whole(rng, 20, 4))


@pytest.mark.slow
def test_mobas_means(rng):
    length = 107
    q, k = whole(rng, length, 2, 8), np.pad(whole(rng, length, 2, 8), [(0, -length % 16), (0, 0), (0, 0)])
    indices = check(q, k.reshape(-1, 16, 2, 8).mean(1), 3, block=16, is_causal=True, local=1)
    assert (indices.max(-1) == np.arange(length)[:, None] // 16).all()


@pytest.mark.quick(block=16, stride=4, span=8)
@pytest.mark.parametrize(("block", "stride", "span"), [(16, 4, 8), (128, 32, 32), (1, 1, 3)])
def test_rows_that_overlap_blocks(rng, block, stride, span):
    keys = 7 * block + stride + 1
    q, k = whole(rng, 30, 4, 8), whole(rng, (keys - span) // stride + 1, 2, 8)
    check(q, k, 3, block=block, stride=stride, span=span, num_keys=keys, is_causal=True, q_offset=keys - 30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", None), ("bfloat16", 0.5), ("float32", np.float32(0.5))], ids=repr
)
def test_nsas_attention_weights(rng, dtype, scale):
    """The first tokens see no summary, so their log-sum-exp is -inf."""
    q, k, (i, j) = normal(rng, 120, 6, 16, dtype=dtype), normal(rng, 29, 2, 16, dtype=dtype), np.ogrid[:120, :120]
    factor, pooling = float(scale or 0.25), {"block": 8, "stride": 4, "span": 8}
    lse = reference.attention(q, k, k, (j <= i)[:, None, 7::4], factor, q, q[..., 0])["lse"].astype(np.float32)
    select = functools.partial(jbs.top_keys, n=6, is_causal=True, first=1, local=2, **pooling)
    indices = (
        jax.jit(select)(q, k, lse=lse, scale=scale)
        if isinstance(scale, np.generic)
        else select(q, k, lse=lse, scale=scale)
    )
    scores = reference.block_scores(q, k, j <= i, lse=lse, scale=factor, **pooling)
    assert_nearly_best(np.asarray(indices), *scores, reference.always_kept(i[:, 0], 15, 8, 1, 2), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [-2.0, 0.0, np.float32(-0.5)], ids=repr)
def test_a_scale_that_is_not_positive_changes_the_order(rng, scale):
    check(whole(rng, 21, 4, 8), whole(rng, 45, 2, 8), 5, scale=scale, relu=True)


def of_scores(scores, n):
    """Ranks rows of given scores, one for each batch entry."""
    k = np.asarray(scores, np.float32)[..., None, None]
    return np.asarray(jbs.top_keys(np.ones((1, 1, 1), np.float32), k, n))[..., 0, 0, :].tolist()


@pytest.mark.interpret
def test_ties_and_special_values():
    nan, inf, huge = np.nan, np.inf, 3e38
    rows = {
        (0, 1, 2): [5, 5, 5, 5, 5, 5],
        (1, 2, 5): [0, 1, 1, 1, 1, 2],
        (0, 2, 3): [-0.0, -1, -0.0, 0.0, 0.0, -0.0],
        (2, 4, 5): [huge, huge, nan, huge, -nan, nan],
        (0, 1, 3): [nan, nan, 1, nan, nan, nan],
        (1, 4, 5): [huge, inf, -inf, huge, inf, inf],
        (0, 1, 4): [-inf, -inf, -inf, -inf, -huge, -inf],
        (1, 3, 4): [-3, -1e-30, -2, -1, 1e-30, -huge],
        (2, 3, 5): [1, 1, 1 + 2**-23, 1 + 2**-22, 1, 1 + 2**-23],
    }
    assert of_scores(list(rows.values()), 3) == [list(best) for best in rows]


@pytest.mark.slow
def test_nan_ranks_as_infinity_does():
    assert of_scores([[np.inf, np.nan], [np.nan, np.inf], [3e38, np.nan]], 1) == [[0], [0], [1]]


@pytest.mark.slow
@pytest.mark.parametrize("relu", [False, True])
def test_nan_in_a_row_shows_in_its_blocks_and_only_where_it_is_seen(rng, relu):
    q, k = whole(rng, 60, 2, 8), whole(rng, 14, 1, 8)
    k[5, 0, 3], q[50] = np.nan, np.nan
    indices = check(q, k, 2, block=8, stride=4, span=8, is_causal=True, relu=relu)
    assert indices[[27, 49, 50], 0].tolist() == [[2, 3], [2, 3], [0, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("n", [10, 75])
def test_n_may_exceed_the_rows(rng, n):
    check(whole(rng, 12, 2, 8), whole(rng, 10, 1, 8), n, is_causal=True, q_offset=-1)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "n"), [(16_385, 2048), (40_000, 17_000)])
def test_rows_too_wide_for_registers(rng, width, n):
    """Thousands of keys tie at the threshold, and the best is the last."""
    q, k = whole(rng, 2, 1, 4), whole(rng, width, 1, 4)
    k[-1] = 100 * q[0]
    assert check(q, k, n)[0, 0, -1] == width - 1


@pytest.mark.slow
@pytest.mark.parametrize(("first", "local", "is_causal"), [(2, 0, True), (0, 3, False), (2, 2, True)])
def test_first_and_local_blocks(rng, first, local, is_causal):
    """They are kept even where the mask hides them, and the first tokens lie before every key."""
    q, k, j = whole(rng, 70, 2, 8), whole(rng, 15, 1, 8), np.arange(60)
    options = {"first": first, "local": local, "is_causal": is_causal, "mask": masks.ranges(6, 50)}
    check(q, k, 4, (j >= 6) & (j < 50), block=4, num_keys=60, q_offset=-3, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "block"),
    [("segments", 4), ("from_mod", 4), ("everything at once", 1)],
)
def test_masks(rng, name, block):
    """The last block is ragged, so its row goes by the last key."""
    options, visible = MASKS[name]()
    q, k = whole(rng, 2, SHAPE[0], 4, 8), whole(rng, 2, -(-SHAPE[1] // block), 2, 8)
    check(q, k, 4, visible, block=block, num_keys=SHAPE[1], **options)


@pytest.mark.slow
def test_decoding(rng):
    """The rows that a sequence has not yet reached hold NaN."""
    q, k, offsets = whole(rng, 3, 1, 4, 8), whole(rng, 3, 49, 2, 8), np.array([197, 90, 2], np.int32)
    k[1, 23:] = k[2] = np.nan
    check(q, k, 5, block=16, stride=4, span=8, num_keys=200, is_causal=True, q_offset=offsets, first=1, local=2)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [2**29, -(2**29), 1000])
def test_an_offset_far_from_the_keys(rng, offset):
    q, k = whole(rng, 5, 2, 8), whole(rng, 10, 1, 8)
    check(q, k, 3, block=4, num_keys=40, is_causal=True, q_offset=np.int32(offset), first=1, local=1)


@pytest.mark.thorough
@pytest.mark.parametrize("block", [1, 4])
def test_each_packed_document_keeps_its_own_first_block(rng, block):
    ids = np.repeat(np.arange(3), [20, 22, 18])
    q, k, same = whole(rng, 60, 2, 8), whole(rng, 60 // block, 1, 8), ids[:, None] == ids
    indices = check(q, k, 2, same, block=block, mask=masks.segments(ids), is_causal=True, first=1, local=1)
    np.testing.assert_array_equal(indices[:, 0, 0], np.array([0, 20, 42])[ids] // block)


@pytest.mark.slow
def test_batches_broadcast(rng):
    check(whole(rng, 2, 1, 21, 4, 8), whole(rng, 3, 45, 2, 8), 4, weights=whole(rng, 3, 21, 4))
    check(whole(rng, 21, 4, 8), whole(rng, 45, 2, 8), 4, weights=whole(rng, 2, 21, 4, dtype="bfloat16"))


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
def test_several_chunks(rng):
    q, k = whole(rng, 150, 4, 8), whole(rng, 74, 1, 8)
    check(q, k, 5, block=4, stride=2, span=4, is_causal=True, local=1, weights=whole(rng, 150, 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("q", "k", "n"),
    [((0, 4), (9, 2), 3), ((5, 4), (0, 2), 3), ((5, 4), (9, 2), 0), ((0, 5, 4), (0, 9, 2), 3)],
    ids=["no queries", "no keys", "no slots", "no examples"],
)
def test_empty_sizes(q, k, n):
    indices = jbs.top_keys(jnp.ones((*q, 8)), jnp.ones((*k, 8)), n, is_causal=True, local=min(n, 1))
    assert (indices.dtype, indices.shape) == (np.int32, (*q[:-1], 2, n))
    assert (indices == -1).all()


@pytest.mark.slow
def test_fewer_keys_than_one_span(rng):
    indices = check(whole(rng, 7, 2, 8), whole(rng, 0, 1, 8), 2, block=4, stride=4, span=8, is_causal=True, local=1)
    assert indices[:, 0].tolist() == [[0, -1]] * 4 + [[0, 1]] * 3


@pytest.mark.slow
@hypothesis.settings(max_examples=4)
@hypothesis.given(
    shape=st.tuples(st.integers(1, 80), st.integers(1, 200)),
    stride=st.sampled_from([2, 1, 8]),
    factors=st.tuples(st.sampled_from([2, 1, 4]), st.integers(1, 3)),
    counts=st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 9)),
    flags=st.fixed_dictionaries({"relu": st.booleans(), "is_causal": st.booleans()}),
    seed=st.integers(0, 2**16),
)
def test_random_problems(shape, stride, factors, counts, flags, seed):
    rng, (block, span) = np.random.default_rng(seed), (stride * x for x in factors)
    q, k = whole(rng, shape[0], 6, 5), whole(rng, max((shape[1] - span) // stride + 1, 0), 2, 5)
    pooling = {"block": block, "stride": stride, "span": span, "num_keys": shape[1]}
    check(q, k, sum(counts), first=counts[0], local=counts[1], q_offset=shape[1] - shape[0], **pooling, **flags)
