"""Hopper's kernel for paged prefill and for MLA, on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from jbs.core.device import HOPPER, assume
from tests.paged.features import NAMES, features
from tests.paged.reference import Batch, assert_matches, check
from tests.support import hopper

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_hopper")]

FAST = hopper.requiring({"paged_attention"})
MIXED = [700, 333, 0, 1500, 41, 9, 128], [1, 333, 0, 130, 4, 0, 128]
PREFILL = functools.partial(Batch.random, size=128, dtype="bfloat16")
LATENT = functools.partial(Batch.random, heads=(4, 1), size=576, value_size=512, latent=True, dtype="bfloat16")
BOTH = pytest.mark.parametrize("random", [PREFILL, LATENT], ids=["prefill", "latent"])
# Only the fast loop runs if the unused slots are finite. With NaN there, each sequence's last tile row is retried.
UNUSED = pytest.mark.parametrize("unused", [1e4, np.nan])


@BOTH
@pytest.mark.parametrize(("page", "unused"), [(8, 1e4), (16, 1e4), (16, np.nan), (64, 1e4), (256, 1e4)])
def test_page_sizes(rng, random, page, unused):
    check(random(rng, *MIXED, page=page, padding=150, unused=unused), transform=FAST)


@pytest.mark.parametrize(
    ("size", "value_size", "dtype"),
    [(64, 64, "float16"), (40, 96, "bfloat16"), (192, 128, "bfloat16"), (256, 256, "float16")],
)
def test_head_sizes(rng, size, value_size, dtype):
    check(
        Batch.random(rng, *MIXED, heads=(6, 2), size=size, value_size=value_size, dtype=dtype, unused=9), transform=FAST
    )


@pytest.mark.parametrize(
    ("heads", "size", "value_size"), [(16, 576, 512), (128, 576, 512), (20, 544, 480), (3, 320, 264)]
)
def test_latent_decoding(rng, heads, size, value_size):
    check(LATENT(rng, [700, 0, 1, 2100], heads=(heads, 1), size=size, value_size=value_size, unused=9), transform=FAST)


@pytest.mark.parametrize("name", NAMES)
def test_masks_and_scores(rng, name):
    batch = PREFILL(rng, *MIXED, padding=20, unused=9)
    check(batch, transform=FAST, **features(batch)[name])


@pytest.mark.parametrize("name", ["window or prefix", "from_mod", "sinks", "softcap and ALiBi", "score_mod"])
def test_masks_and_scores_on_a_latent(rng, name):
    batch = LATENT(rng, *MIXED, padding=20, unused=9)
    check(batch, transform=FAST, **features(batch)[name])


@BOTH
@UNUSED
def test_long_sequences_are_split(rng, random, unused):
    batch = random(rng, [9001, 50, 5000], [140, 1, 17], unused=unused)
    with assume(HOPPER):
        check(batch, transform=FAST, sinks=np.array([9, 0, 1, 5], np.float32), v_scale=2.0)


@BOTH
def test_bad_sequences_reach_no_other(rng, random):
    batch = random(rng, [700, 333, 300, 200, 150], [100, 50, 1, 70, 150], unused=9)
    expected = batch.expected()
    batch.table[0, 3], batch.lengths[2], batch.k_pages[batch.table[3, 0]], batch.q[batch.rows(3)] = (
        -7,
        2**30,
        np.nan,
        np.nan,
    )
    actual = batch.attend(FAST)
    for sequence in (0, 2, 3):
        assert all(jnp.isnan(x[batch.rows(sequence)]).all() for x in actual)
    for sequence in (1, 4):
        assert_matches(actual, expected, batch.rows(sequence))


def test_the_next_sequence_changes_no_bit(rng):
    batch = PREFILL(rng, [900, 333], [37, 333], unused=9)
    attend = jax.jit(jbs.paged_attention)
    clean = np.asarray(attend(*batch.arguments))
    batch.q[37:] *= 100
    np.testing.assert_array_equal(attend(*batch.arguments)[:37], clean[:37])


@BOTH
def test_the_same_inputs_give_the_same_bits(rng, random):
    batch = random(rng, rng.integers(600, 4000, 40), [600, *[1] * 39], unused=0)
    options = {"value_size": batch.values[0].shape[-1], "mask": masks.window(3000)}
    attend, arguments = (
        jax.jit(lambda *x: jbs.paged_attention(*x, **options).view(jnp.uint16)),
        jax.device_put(batch.arguments),
    )
    with assume(HOPPER):
        first = attend(*arguments)
        assert all(jnp.array_equal(attend(*arguments), first) for _ in range(200))


def test_a_step_without_prefill_reads_no_stale_work_item(rng):
    batch = PREFILL(rng, [40] * 20, [1] * 20, unused=9)
    stale = [jnp.arange(2**size, dtype=jnp.int32) * 2**20 for size in range(6, 22)]
    jax.block_until_ready(stale).clear()
    check(batch, transform=FAST, alibi_slopes=np.full(4, 0.1, np.float32))
