"""The values of paged attention, against dense attention in float64."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from jbs.core.device import Device, assume
from tests.paged.features import NAMES, features
from tests.paged.reference import Batch, assert_matches, check
from tests.support.marks import HUGE
from tests.support.reference import portable

# Decoding, a whole prefill, an idle slot, a chunk of a prefill, speculative tokens, and a sequence that waits.
MIXED = [70, 33, 0, 150, 41, 9], [1, 33, 0, 20, 4, 0]


@pytest.mark.quick(page=16, dtype="bfloat16")
@pytest.mark.interpret(page=16, dtype="bfloat16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("page", [1, 4, 16, 256])
def test_any_mix_of_prefill_and_decoding(rng, page, dtype):
    check(Batch.random(rng, *MIXED, page=page, dtype=dtype, padding=3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "size", "value_size"),
    [((1, 1), 1, 1), ((9, 3), 24, 40), ((8, 8), 64, 64), ((72, 1), 16, 16), ((4, 1), 192, 128), ((2, 1), 576, 512)],
)
@pytest.mark.parametrize("counts", [None, [1, 19, 0, 3]], ids=["decoding", "mixed"])
def test_heads(rng, heads, size, value_size, counts):
    check(Batch.random(rng, [1, 100, 0, 32], counts, heads=heads, size=size, value_size=value_size, dtype="bfloat16"))


@pytest.mark.thorough
@pytest.mark.quick(name="window or prefix")
@pytest.mark.quick(name="from_mod")
@pytest.mark.quick(name="score_mod")
@pytest.mark.parametrize("name", NAMES)
def test_masks_and_scores(rng, name):
    batch = Batch.random(rng, *MIXED, page=4, padding=18)
    check(batch, **features(batch)[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_masks_and_scores_in_split_decoding(rng, name):
    batch = Batch.random(rng, [70, 1700, 0, 1], dtype="float16")
    check(batch, **features(batch)[name])


@pytest.mark.slow
@pytest.mark.interpret(counts=[1, 2])
@pytest.mark.parametrize("counts", [None, [1, 2], [40, 17]], ids=["decoding", "speculative", "prefill"])
def test_long_sequences_are_split_and_merged(rng, counts):
    batch = Batch.random(rng, [1700, 50], counts, page=64, heads=(2, 1), unused=1.0)
    check(batch, sinks=np.array([5, 0], np.float32), v_scale=2.0)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("multiprocessors", [1, 7, 132])
def test_the_work_list_holds_any_spread_of_lengths(rng, multiprocessors):
    """Lengths near one and a half shares make the most splits."""
    for lengths in ([20_000, 1, 1, 1], [3100] * 4, [6100, 6100, 3000, 700]):
        with assume(Device(90, multiprocessors)), portable():
            check(Batch.random(rng, lengths, [1, 17, 1, 16] if lengths[1] > 1 else None, heads=(2, 1), unused=0.0))


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("is_mixed", [False, True], ids=["decoding", "mixed"])
def test_over_a_thousand_sequences(rng, is_mixed):
    """The work list takes them in several blocks, and each block has some that are split."""
    lengths = np.where(np.arange(1100) % 200 == 7, 4000, rng.integers(40, 70, 1100))
    counts = rng.choice([0, 1, 1, 5, 40], 1100) if is_mixed else None
    check(Batch.random(rng, lengths, counts, heads=(3, 1), size=64, dtype="bfloat16", unused=9))


@pytest.mark.thorough
@pytest.mark.quick(cached="float8_e4m3fn", dtype="bfloat16")
@pytest.mark.interpret(cached="float8_e4m3fn", dtype="bfloat16")
@pytest.mark.interpret(cached="float8_e5m2", dtype="float16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("cached", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_pages_stand_for_their_product_with_the_scale(rng, cached, dtype):
    batch = Batch.random(rng, [70, 33], [1, 3], dtype=dtype, cached=cached)
    check(batch, k_scale=0.75, v_scale=np.array([3, 0.01], np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("cached", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_float8_value_is_read_exactly(cached, dtype):
    values = np.arange(256, dtype=np.uint8).view(jnp.dtype(cached))
    pages = np.broadcast_to(values[:, None, None, None], (256, 1, 1, 16))
    q, table = jnp.zeros((256, 1, 16), dtype), np.arange(256)[:, None]
    out = jbs.paged_attention(q, np.zeros_like(pages), pages, table, np.ones(256, int))
    wide = values.astype(np.float32)
    np.testing.assert_array_equal(np.asarray(out[:, 0, 5], np.float32), np.where(np.isfinite(wide), wide, np.nan))


@pytest.mark.thorough
@pytest.mark.quick(size=48, value_size=32, cached=None)
@pytest.mark.interpret(size=48, value_size=32, cached=None)
@pytest.mark.parametrize(
    ("size", "value_size", "cached"), [(48, 32, None), (96, 70, None), (576, 512, None), (576, 512, "float8_e4m3fn")]
)
def test_a_shared_latent(rng, size, value_size, cached):
    options = {"size": size, "value_size": value_size, "cached": cached}
    batch = Batch.random(rng, [70, 33], [1, 18], heads=(3, 1), latent=True, dtype="bfloat16", **options)
    check(batch, k_scale=0.5, v_scale=0.5, ours={"v_scale": None})


def test_sequences_may_share_pages_and_be_longer_than_the_pool(rng):
    batch = Batch.random(rng, [32, 5], [2, 1])
    batch.table = np.stack([np.tile(batch.table[0, :2], 4)] * 2)
    batch.lengths = np.array([128, 40], np.int32)
    batch.keys, batch.values = ([np.tile(x[0], (4, 1, 1))[:n] for n in (128, 40)] for x in (batch.keys, batch.values))
    check(batch)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_huge_scores(rng, dtype):
    batch = Batch.random(rng, [1700, 33], [1, 20], dtype=dtype)
    actual, expected = batch.attend(scale=1e4), batch.expected(scale=1e4)
    np.testing.assert_allclose(np.asarray(actual[0], np.float32), expected[0], atol=2e-2)


@pytest.mark.slow
@hypothesis.given(st.data())
def test_random_batches(data):
    """The shapes are fixed, so that the cases share two programs."""
    lengths = data.draw(st.lists(st.integers(0, 79), min_size=4, max_size=4))
    counts = [data.draw(st.integers(0, min(n, 20))) for n in lengths]
    left = data.draw(st.integers(0, 80))
    batch = Batch.random(np.random.default_rng(0), lengths, counts, page=4, padding=80 - sum(counts))
    pools = (np.pad(x, [(0, 82 - len(x)), *[(0, 0)] * 3]) for x in (batch.k_pages, batch.v_pages))
    table = np.pad(batch.table, [(0, 0), (0, 21 - batch.table.shape[1])], constant_values=-1)
    actual = windowed(batch.q, *pools, table, batch.lengths, batch.starts, left=left)
    assert_matches(actual, batch.expected(lambda b, h, i, j: i - j <= left))


@jax.jit
def windowed(*arguments, left):
    return jbs.paged_attention(*arguments, mask=masks.window(left), return_lse=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "sequences", "pages", "most"), [(0, 2, 2, 1), (3, 0, 2, 1), (0, 0, 2, 1), (3, 2, 0, 1), (3, 2, 2, 0)]
)
def test_empty_arguments(tokens, sequences, pages, most):
    q, pool = jnp.ones((tokens, 2, 8)), jnp.ones((pages, 4, 1, 8))
    tables = np.zeros((sequences, most), int), np.zeros(sequences, int), np.zeros(sequences + 1, int)
    out = jbs.paged_attention(q, pool, pool, *tables, mask=masks.from_mod(lambda b, h, i, j: b < j))
    np.testing.assert_array_equal(out, np.zeros(q.shape))
    np.testing.assert_array_equal(jbs.append_to_pages(pool, 2 * q[:, :1], *tables), pool)


@HUGE
@pytest.mark.gpu
def test_a_pool_of_over_2_to_the_31_entries(rng):
    batch = Batch.random(rng, [300, 200], [1, 200], heads=(8, 8), size=128, dtype="bfloat16")
    first = 2**31 // batch.k_pages[0].size + 5
    batch.k_pages, batch.v_pages = (jnp.pad(x, [(first, 0), *[(0, 0)] * 3]) for x in (batch.k_pages, batch.v_pages))
    batch.table += first
    check(batch)
