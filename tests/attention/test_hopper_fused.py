"""Hopper's fused backward kernel for attention, against float64 and the portable kernels. Needs a Hopper GPU."""

import functools

import numpy as np
import pytest

import jbs
from jbs import masks
from tests.attention.checks import check_isolated, check_large_scores, tokens
from tests.attention.test_hopper import ATTENTION, check_fast
from tests.support.hopper import check_repeatable, requiring
from tests.support.reference import Input

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_hopper")]

FUSED = {"attention", "attention_dqkv"}


@pytest.fixture(autouse=True)
def short_fused_length(monkeypatch):
    """Lets short sequences take the fused backward pass."""
    monkeypatch.setattr("jbs.ops.attention.hopper_config.FUSED_LENGTH", 1)


@pytest.mark.parametrize(
    ("shape", "heads", "sizes", "bounds", "reproducible"),
    [
        ((640, 640), (2, 2), (128, 128), (None, 0), True),
        ((385, 385), (6, 2), (96, 96), (None, 0), False),
        ((300, 411), (2, 2), (128, 72), (None, None), True),
        ((700, 700), (4, 2), (80, 80), (255, 0), True),
        ((512, 512), (2, 2), (128, 128), (30, 70), False),
        ((300, 600), (2, 1), (128, 128), (1, 300), True),
        ((600, 300), (2, 2), (128, 128), (300, 0), True),
    ],
    ids=str,
)
def test_bands(rng, shape, heads, sizes, bounds, reproducible):
    left, right = (max(shape) if x is None else x for x in bounds)
    visible = np.triu(np.tri(*shape, right, dtype=bool), -left)
    check_fast(tokens(rng, shape, heads, sizes, (2,), "bfloat16"), masks.window(*bounds), visible, FUSED, reproducible)


@pytest.mark.parametrize(
    ("shared", "expected"), [([0], FUSED), ([1], FUSED), ([1, 2], ATTENTION)], ids=["q", "k", "k and v"]
)
def test_tokens_that_the_batch_shares(rng, shared, expected):
    qkv = tokens(rng, (256, 256), (2, 2), (128, 128), (3,), "float16")
    check_fast([Input(x.values[0]) if n in shared else x for n, x in enumerate(qkv)], expected=expected)


def test_nan_in_one_token_reaches_only_what_it_touches(rng):
    visible = np.triu(np.tri(384, dtype=bool), -100)
    for spoiled in ("q", "k", "v", "cotangent"):
        check_isolated(rng, masks.window(100), visible, (384, 2, 128), spoiled, "bfloat16", 160, requiring(FUSED))


@pytest.mark.usefixtures("default_promotion")
def test_scores_up_to_1e8(rng):
    for size in (64, 20_480):
        check_large_scores(rng, (256, 2, 128), size, "bfloat16", transform=requiring(FUSED))


@pytest.mark.parametrize("left", [None, 1000])
def test_200_runs_on_the_whole_gpu_give_the_same_bits(left):
    check_repeatable(functools.partial(jbs.attention, mask=masks.window(left, 0)), [(8000, 8, 128)] * 3, FUSED)
