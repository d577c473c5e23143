"""Lookups: values and dense gradients."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jbs
from jbs import embedding, mx4
from jbs.embedding import Request, Tables
from tests.embedding.reference import Case
from tests.support.reference import Input, assert_close, check

MIXED = [(5, 1), (9, 3), (4, 8), (7, 20)]


def check_case(case, rng, mode="sum", dtype="float32", weighted=True):
    weights, *tables = case.inputs(rng, dtype)
    fn, reference = (
        functools.partial(f, *([] if weighted else [None]), mode=mode) for f in (case.lookup, case.reference)
    )
    check(fn, reference, *([weights] if weighted else []), *tables, floor=1)


@pytest.mark.quick(mode="mean", weighted=True)
@pytest.mark.parametrize(
    ("mode", "dtype", "weighted"),
    [("sum", "float32", False), ("mean", "float32", True), ("sum", "bfloat16", True), ("mean", "float16", False)],
)
def test_tables_of_many_shapes_with_a_shared_one(rng, mode, dtype, weighted):
    check_case(Case.random(rng, MIXED, features=[3, 0, 1, 3, 2]), rng, mode, dtype, weighted)


@pytest.mark.slow
@pytest.mark.interpret
def test_a_batch_size_for_each_feature(rng):
    case = Case.random(rng, MIXED, sizes=[2, 0, 9, 1, 3], features=[1, 0, 3, 1, 0])
    check_case(case, rng, "mean")
    results = embedding.lookup(case.tables(jnp.ones(shape) for shape in MIXED), case.request())
    assert [x.shape for x in results] == [(2, 3), (0, 1), (9, 20), (1, 3), (3, 1)]


@pytest.mark.quick(widths=(128,))
@pytest.mark.parametrize("widths", [(128,), (4, 132), (600, 1)], ids=str)
def test_wide_tables_and_long_bags(rng, widths):
    check_case(Case.random(rng, [(6, width) for width in widths], longest=19), rng)


@pytest.mark.quick(mode="sum")
@pytest.mark.interpret(mode="sum")
@pytest.mark.parametrize(("mode", "weighted", "widths"), [("sum", False, (128,)), ("mean", True, (65, 132))], ids=str)
def test_bags_that_are_summed_lowest_row_first(rng, monkeypatch, mode, weighted, widths):
    if jbs.current_backend() != "xla":
        monkeypatch.setattr("jbs.ops.embedding.config.SORTED_LOOKUP_HEIGHTS", range(2**27))
    case = Case.random(rng, [(23, width) for width in widths], sizes=5, longest=70)
    assert len(case.indices) >= 16 * (len(case.offsets) - 1)
    check_case(case, rng, mode, weighted=weighted)


@pytest.fixture
def short_pieces(monkeypatch):
    if jbs.current_backend() != "xla":
        monkeypatch.setattr("jbs.ops.embedding.config.piece_size", lambda *_: 8)


@pytest.mark.slow
@pytest.mark.interpret(mode="mean")
@pytest.mark.parametrize(
    ("mode", "dtype", "widths"), [("mean", "float32", (3, 0, 130)), ("sum", "bfloat16", (600, 8))], ids=str
)
def test_bags_that_are_cut_into_pieces(rng, short_pieces, mode, dtype, widths):
    case = Case.random(rng, [(6, width) for width in widths], sizes=2, longest=30)
    assert np.diff(case.offsets).max() > 16
    check_case(case, rng, mode, dtype)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("form", ["plain", "sorted", "MX4"])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_few_very_long_bags_among_many(rng, form, mode):
    height, lengths = 2**17 if form == "sorted" else 1000, rng.integers(40, size=(2, 3000))
    lengths[0, [0, 7, 8, -1]], lengths[1, 5] = (129, 70_000, 257, 128), 3000
    offsets = np.cumulative_sum(lengths, axis=1, include_initial=True)
    table, indices = rng.integers(-2, 3, (height, 96)).astype("f4"), rng.integers(-1, height, offsets.max())
    given = mx4.quantize(table) if form == "MX4" else table
    result = jax.vmap(lambda offsets: jbs.embedding_bag(given, indices, offsets, mode=mode))(offsets)
    terms = np.concatenate([table[indices], np.ones((len(indices), 1))], 1) * (indices >= 0)[:, None]
    sums = np.diff(np.cumulative_sum(terms, axis=0, include_initial=True)[offsets], axis=1)
    np.testing.assert_allclose(result, sums[..., :-1] / (np.maximum(sums[..., -1:], 1) if mode == "mean" else 1), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bags_that_are_long_on_average(rng, dtype):
    table, indices = rng.integers(-2, 3, (9, 20)).astype(jnp.dtype(dtype)), rng.integers(9, size=700)
    offsets, weights = np.array([0, 5, 5, 700]), rng.integers(-1, 2, 700).astype(np.float32)
    terms = table[indices].astype(np.float64) * weights[:, None]
    result = jbs.embedding_bag(table, indices, offsets, weights=weights)
    np.testing.assert_array_equal(np.asarray(result, np.float64), [x.sum(0) for x in np.split(terms, offsets[1:-1])])


@pytest.mark.large
def test_many_bags_from_a_tall_table(rng):
    table, indices = rng.integers(-8, 8, (2**17, 68)).astype("f4"), rng.integers(-1, 2**17 + 1, (1000, 40))
    indices[0, :4] = 2**27 + 1, 2**31 - 1, -(2**31), 2**17 - 1
    expected = np.where(((indices >= 0) & (indices < len(table)))[..., None], table[indices % len(table)], 0).sum(1)
    np.testing.assert_array_equal(jbs.embedding_bag(table, indices.ravel(), np.arange(1001) * 40), expected)


@pytest.mark.thorough
@pytest.mark.quick(sizes=[1, 2, 3])
@pytest.mark.interpret(sizes=[1, 2, 3])
@pytest.mark.parametrize(
    ("shapes", "sizes", "features"),
    [
        ([(5, 4)] * 3, 3, [2, 1, 0]),
        ([(9, 4), (6, 8), (3, 12)], [1, 2, 3], None),
        ([(5, 128)] * 3, [2, 2, 40], None),
        ([(5, 128)] * 4, [2, 40, 0, 2], [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_features_that_differ_in_equal_steps_or_nearly(rng, shapes, sizes, features):
    check_case(Case.random(rng, shapes, sizes, features), rng)


@pytest.mark.slow
@pytest.mark.interpret
def test_more_tables_than_one_branch_picks_from(rng):
    check_case(Case.random(rng, [(2 + n % 3, 2) for n in range(18)], sizes=1), rng, weighted=False)


@pytest.mark.slow
@settings(max_examples=6)
@given(
    shapes=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9)), min_size=1, max_size=3),
    mode=st.sampled_from(["sum", "mean"]),
    is_joined=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_shapes(shapes, mode, is_joined, seed):
    rng = np.random.default_rng(seed)
    features = rng.integers(len(shapes), size=rng.integers(1, 4)).tolist()
    sizes = int(rng.integers(1, 5)) if is_joined else rng.integers(5, size=len(features)).tolist()
    check_case(Case.random(rng, shapes, sizes, features), rng, mode)


@pytest.mark.quick(longest=3)
@pytest.mark.quick(shapes=[(0, 2)])
@pytest.mark.parametrize(
    ("shapes", "sizes", "longest"),
    [([(3, 2)], 0, 2), ([(3, 2)], 2, 0), ([(0, 2)], 2, 2), ([(0, 2), (3, 0), (2, 2)], 2, 3)],
    ids=["no bags", "no indices", "no rows", "some empty tables"],
)
def test_empty(rng, shapes, sizes, longest):
    check_case(Case.random(rng, shapes, sizes, longest=longest, padding=0), rng, "mean")


def test_what_is_not_in_a_bag_reaches_nothing():
    table = jnp.array([[np.nan], [2.0], [np.inf]])
    indices, offsets = jnp.array([1, -1, 3, 0, 0]), jnp.array([0, 3, 3])
    weights = jnp.array([5, np.nan, np.inf, np.nan, np.nan])
    result, pullback = jax.vjp(lambda t, w: jbs.embedding_bag(t, indices, offsets, weights=w), table, weights)
    of_table, of_weights = pullback(jnp.array([[1.0], [np.nan]]))
    assert result.tolist() == [[10], [0]]
    assert of_table.tolist() == [[0], [5], [0]]
    assert of_weights.tolist() == [2, 0, 0, 0, 0]


def test_sums_are_in_float32():
    table, indices = jnp.ones((1, 1), jnp.bfloat16), jnp.zeros(300, jnp.int32)
    result, pullback = jax.vjp(lambda t: jbs.embedding_bag(t, indices, jnp.array([0, 300])), table)
    assert result.item() == pullback(jnp.ones_like(result))[0].item() == 300  # In bfloat16 they would stop at 256.


@pytest.mark.quick(seed=0)
@pytest.mark.parametrize("seed", range(2))
def test_bad_offsets_are_clipped_and_never_fall(seed):
    rng = np.random.default_rng(seed)
    case = Case.random(rng, [(4, 3), (6, 8)], sizes=4, padding=3)
    wild = rng.integers(-4, len(case.indices) + 3, size=len(case.offsets)).astype(np.int32)
    wild[[1, -2]] = -(2**31), 2**31 - 1
    wild[0] = seed * 3
    read = dataclasses.replace(case, offsets=np.maximum.accumulate(wild.clip(0, len(case.indices))))
    check(dataclasses.replace(case, offsets=wild).lookup, read.reference, *case.inputs(rng), floor=1)


@pytest.mark.parametrize("length", [2, 70])
def test_an_offset_raises_all_later_ones_of_its_own_request(rng, length):
    offsets = np.arange(length) + rng.integers(-9, 3, size=(3, length))
    offsets[0, length // 3], offsets[1, length // 2 :] = length * 5 // 6, 0
    indices = rng.integers(7, size=max(length - 3, 1))
    result = jax.jit(jbs.embedding_bag)(np.arange(1, 8, dtype="f4")[:, None], indices, offsets)
    read = np.maximum.accumulate(offsets.clip(0, len(indices)), axis=1)
    np.testing.assert_array_equal(result[..., 0], np.diff(np.append(0, np.cumsum(indices + 1))[read]))


@pytest.mark.quick(dtype="uint64")
@pytest.mark.once
@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32", "int16", "uint8"])
def test_integers_of_any_width_never_wrap_into_the_table(dtype):
    far = {"int64": 2**32 + 1, "uint64": 2**63 + 1}.get(dtype, np.iinfo(dtype).max)
    indices, offsets, table = np.array([2, far], dtype), np.array([0, 2], dtype), np.arange(3, dtype="f4")[:, None] + 1
    assert jbs.embedding_bag(table, indices, offsets, mode="mean").item() == 3
    assert jax.jit(embedding.lookup)(Tables.from_arrays([table]), Request(indices, offsets)).item() == 3
    with jax.enable_x64():
        fn = jax.value_and_grad(lambda t: jbs.embedding_bag(t, jnp.asarray(indices), jnp.asarray(offsets)).sum())
        value, gradient = fn(table)
    assert (value, gradient.tolist()) == (3, [[0], [0], [1]])


@pytest.mark.quick(group_size=6)
@pytest.mark.interpret(shapes=[(3, 20)])
@pytest.mark.parametrize(
    ("shapes", "group_size", "mode"),
    [
        ([(6, 128)], 32, "sum"),
        ([(5, 33), (3, 7), (3, 600)], 32, "mean"),
        ([(3, 20)], 8, "sum"),
        ([(3, 70)], 64, "mean"),
        ([(4, 9)], 6, "sum"),
        ([(5, 128), (3, 250)], 32, "mean"),
        ([(6, 30)], 8, "sum"),
    ],
    ids=str,
)
def test_mx4_tables(rng, shapes, group_size, mode):
    case = Case.random(rng, shapes, longest=6)
    case.indices[: case.offsets[3]][-1:] = shapes[0][0] - 1  # The last row can end within a word.
    packed = [mx4.quantize(rng.normal(size=shape).astype("f4"), group_size=group_size) for shape in shapes]
    restored = [np.asarray(mx4.dequantize(q), np.float64) for q in packed]
    fn, reference = (lambda w: case.lookup(w, *packed, mode=mode)), (lambda w: case.reference(w, *restored, mode=mode))
    check(fn, reference, Input.random(rng, case.indices.shape))


@pytest.mark.interpret
def test_mx4_rows_of_any_size_come_back_exactly():
    sizes = np.array([[2.0**-126], [1], [2.0**124], [np.nan]], np.float32)
    table = mx4.quantize(sizes * np.array([[4, -6, 0, 1]], np.float32))
    result = jbs.embedding_bag(table, jnp.arange(4), jnp.arange(5))
    assert result.dtype == jnp.float32
    np.testing.assert_array_equal(result, mx4.dequantize(table))


@pytest.mark.once
def test_tables_are_a_pytree_of_the_arrays_themselves():
    arrays = [jnp.ones((3, 2)), jnp.zeros((1, 5))]
    tables = Tables.from_arrays(arrays, feature_to_table=np.array([1, 1, 0]))
    assert all(a is b is c for a, b, c in zip(arrays, tables.to_arrays(), jax.tree.leaves(tables), strict=True))
    request = Request(jnp.array([0, 0, 2]), jnp.arange(4))
    gradient = jax.grad(lambda tables: embedding.lookup(tables, request).sum())(tables)
    assert gradient.feature_to_table == (1, 1, 0)
    assert_close(gradient.to_arrays()[1], np.full((1, 5), 2.0))


@pytest.mark.once
def test_one_launch_serves_all_the_tables(rng):
    case = Case.random(rng, MIXED)
    used = jbs.kernels_used(case.lookup, None, *(jnp.ones(shape) for shape in MIXED))
    assert list(used) == ([] if jbs.current_backend() == "xla" else ["lookup_kernel"])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_mx4_bags_that_are_cut_into_pieces(rng, short_pieces, mode):
    table, indices, offsets = rng.integers(-2, 3, (5, 40)).astype("f4"), rng.integers(5, size=50), [0, 3, 41, 50]
    expected = [getattr(table[bag], mode)(0) for bag in np.split(indices, offsets[1:-1])]
    result = jbs.embedding_bag(mx4.quantize(table), indices, np.array(offsets), mode=mode)
    assert_close(result, np.array(expected))
