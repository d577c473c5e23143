"""`append_to_pages`, against a loop over the tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.paged.reference import Batch

pytestmark = pytest.mark.once


def new_tokens(batch):
    """The last keys of each sequence, and a pool that lacks them."""
    new, pool, page = (
        np.ones((len(batch.q), *batch.k_pages.shape[2:]), batch.q.dtype),
        batch.k_pages.copy(),
        batch.k_pages.shape[1],
    )
    for sequence, keys in enumerate(batch.keys):
        rows = range(len(new))[batch.rows(sequence)]
        for row, position in zip(rows[::-1], range(len(keys))[::-1], strict=False):
            new[row] = keys[position]
            pool[batch.table[sequence, position // page], position % page] = 9
    return pool, new


@pytest.mark.quick(page=4)
@pytest.mark.parametrize("page", [1, 4, 64])
@pytest.mark.parametrize("counts", [None, [1, 33, 0, 0, 5]], ids=["decoding", "mixed"])
def test_it_writes_the_new_tokens_and_nothing_else(rng, page, counts):
    batch = Batch.random(
        rng, [70, 33, 0, 9, 16], counts, page=page, padding=3 * bool(counts), dtype="bfloat16", unused=7
    )
    for run in (jbs.append_to_pages, jax.jit(jbs.append_to_pages)):
        np.testing.assert_array_equal(run(*new_tokens(batch), *batch.arguments[3:]), batch.k_pages)


@pytest.mark.thorough
@pytest.mark.parametrize(("cached", "largest"), [("float8_e4m3fn", 448), ("float8_e5m2", 57344)])
def test_float8_is_scaled_and_saturates(cached, largest):
    new = jnp.array([[[3, -1e9, np.nan, np.inf], [3, 1e9, 0, 0.5]]], jnp.bfloat16)
    pages = jbs.append_to_pages(jnp.zeros((1, 1, 2, 4), cached), new, [[0]], [1], scale=np.array([2, 0.25]))
    values = np.asarray(pages[0, 0], np.float32)
    assert not np.isfinite(values[0, 2:]).any()
    np.testing.assert_array_equal([*values[0, :2], *values[1]], [1.5, -largest, 12, largest, 0, 2])


@pytest.mark.thorough
@pytest.mark.quick(cached="bfloat16")
@pytest.mark.parametrize("cached", ["float32", "bfloat16"])
def test_a_step_makes_no_copy_of_a_donated_pool(cached):
    def step(pool, q, *tables):
        pool = jbs.append_to_pages(pool, q, *tables)
        return pool, jbs.paged_attention(q, pool, pool, *tables)

    pool = jax.ShapeDtypeStruct((2**15, 16, 2, 64), cached)
    q = jnp.zeros((32, 2, 64), cached)
    tables = np.zeros((4, 8), np.int32), np.zeros(4, np.int32), np.zeros(5, np.int32)
    memory = jax.jit(step, donate_argnums=0).lower(pool, q, *tables).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.size * pool.dtype.itemsize
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 4


def test_sequences_may_write_other_slots_of_a_shared_page():
    """The second continues a prompt that the first writes in the same call. The last two rows are padding."""
    new = np.arange(1, 6, dtype=np.float32).reshape(5, 1, 1)
    pages = jbs.append_to_pages(np.zeros((1, 4, 1, 1), np.float32), new, [[0], [0]], [2, 3], [0, 2, 3])
    assert pages.ravel().tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize("tokens", [4, 1100])
def test_a_slot_that_traced_tables_give_to_two_tokens_gets_nan(tokens):
    """The last sequence has the page of the first. The two before it are idle, and share that page too."""
    table, lengths = np.r_[np.arange(tokens - 3), 0, 0, 0][:, None], np.r_[np.full(tokens - 3, 2), 0, 0, 2]
    pool, new = np.zeros((tokens - 2, 2, 1, 1), np.float32), np.ones((tokens, 1, 1), np.float32)
    pages = jax.jit(jbs.append_to_pages)(pool, new, table, lengths)
    np.testing.assert_array_equal(pages[..., 0, 0], [[0, np.nan], *[[0, 1]] * (tokens - 4), [0, 0]])
