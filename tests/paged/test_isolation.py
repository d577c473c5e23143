"""Nothing in one sequence reaches another, and nothing that is unused reaches any."""

import functools

import jax
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.paged.reference import Batch, assert_matches

attend = jax.jit(functools.partial(jbs.paged_attention, return_lse=True))
append = jax.jit(jbs.append_to_pages)


@pytest.fixture
def batch(rng):
    return Batch.random(rng, [40, 37, 50, 8], [2, 20, 1, 3], page=8, padding=2)


def check_only(batch, expected, bad_rows):
    actual = attend(*batch.arguments)
    is_bad = np.isin(np.arange(len(batch.q)), bad_rows)
    assert all(np.isnan(np.asarray(x)[is_bad]).all() for x in actual)
    assert_matches(actual, expected, ~is_bad)


@pytest.mark.interpret(page=-1)
@pytest.mark.parametrize("page", [-1, 20, 2**31 - 1, -(2**31)])
def test_a_page_outside_the_pool_gives_nan_for_its_sequence(batch, page):
    expected = batch.expected()
    batch.table[1, 4] = batch.table[2, 0] = page
    check_only(batch, expected, range(2, 23))


@pytest.mark.parametrize("length", [-1, 0, 19, 65, 2**31 - 1, -(2**31)])
def test_so_does_a_bad_length(batch, length):
    expected = batch.expected()
    batch.lengths[1] = length
    check_only(batch, expected, range(2, 22))


@pytest.mark.parametrize(
    ("starts", "bad_rows"),
    [
        ([1, 2, 22, 23, 26], range(2)),
        ([0, 999, 22, 23, 26], range(22)),
        ([0, 2, -5, 23, 26], range(2, 23)),
        ([0, 2, 1, 23, 26], range(23)),
        ([0, 2, 22, 23, 29], range(23, 28)),
    ],
)
def test_a_bad_start_gives_nan_for_the_rows_whose_owner_is_in_doubt(batch, starts, bad_rows):
    expected = batch.expected()
    batch.starts = np.array(starts, np.int32)
    check_only(batch, expected, bad_rows)


@pytest.mark.parametrize("name", ["q", "k_pages", "v_pages"])
def test_nan_changes_no_bit_of_another_sequence(batch, name):
    clean = np.asarray(attend(*batch.arguments)[0])
    getattr(batch, name)[batch.rows(1) if name == "q" else batch.table[1, 0]] = np.nan
    out = np.asarray(attend(*batch.arguments)[0])
    assert np.isnan(out[2:22]).all()
    np.testing.assert_array_equal(*(np.delete(x, batch.rows(1), 0) for x in (out, clean)))


@pytest.mark.thorough
@pytest.mark.quick(prefix=8)
@pytest.mark.parametrize("prefix", [0, 8])
def test_the_pages_before_a_window_may_be_freed(rng, prefix):
    batch = Batch.random(rng, [200, 100], [1, 20], page=8)
    expected = batch.expected(lambda b, h, i, j: (i - j <= 15) | (j < prefix))
    for sequence, freed in enumerate([slice(prefix // 8, 23), slice(prefix // 8, 8)]):
        for pool in (batch.k_pages, batch.v_pages):
            pool[batch.table[sequence, freed]] = np.nan
        batch.table[sequence, freed][::2] = -1
    mask = masks.window(15) | masks.prefix(prefix) if prefix else masks.window(15)
    assert_matches(batch.attend(lambda fn: fn, mask=mask), expected)


@pytest.mark.interpret
def test_garbage_stays_within_the_buffers(rng, batch):
    """The interpreter checks every address. A sequence whose numbers happen to be sound gives its usual result."""
    for high in (9, 30, 2**31):
        table, lengths, starts = (rng.integers(-high // 8, high, x.shape, np.int32) for x in batch.arguments[3:])
        for tables in ((table, lengths, starts), (table, batch.lengths, batch.starts), (batch.table, lengths, starts)):
            out, lse = map(np.asarray, attend(*batch.arguments[:3], *tables))
            np.testing.assert_array_equal(np.isnan(out).any(-1), np.isnan(lse))


@pytest.mark.once
@pytest.mark.parametrize(("name", "index", "value"), [("table", (1, 4), -1), ("table", (1, 2), 20), ("lengths", 1, 65)])
def test_nothing_of_a_bad_sequence_is_appended(batch, name, index, value):
    pool, new = np.zeros_like(batch.k_pages), np.ones((28, 2, 16), np.float32)
    new[batch.rows(1)] = 0
    expected = append(pool, new, *batch.arguments[3:])
    getattr(batch, name)[index] = value
    np.testing.assert_array_equal(append(pool, np.ones_like(new), *batch.arguments[3:]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_a_wrong_traced_scale_gives_nan_for_its_head(batch, name):
    for wrong in (0, -1, np.inf):
        out = np.asarray(attend(*batch.arguments, **{name: np.array([1, wrong], np.float32)})[0])
        assert np.isnan(out[:26, 2:]).all()
        assert np.isfinite(out[:, :2]).all()
        assert not out[26:].any()


@pytest.mark.slow
def test_an_unused_entry_need_not_fit_int32(batch):
    table = batch.table.astype(np.int64)
    table[3, 1:] = 2**40
    actual = jbs.paged_attention(*batch.arguments[:3], table, *batch.arguments[4:], return_lse=True)
    assert_matches(actual, batch.expected())
