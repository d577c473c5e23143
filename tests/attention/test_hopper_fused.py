"""Hopper's fused backward kernel for attention, against float64 and the portable kernels. Needs a Hopper GPU."""

import functools

import jax
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.attention.checks import check_isolated, check_large_scores, check_with_nan, tokens
from tests.attention.test_hopper import check_fast
from tests.masks.reference import RandomMasks, name_of
from tests.support.hopper import check_repeatable, fast_kernels, requiring
from tests.support.reference import Input, Pattern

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
        ((640, 640), (8, 2), (64, 64), (None, 0), True),
        ((385, 411), (2, 2), (40, 56), (None, None), True),
        ((700, 700), (4, 2), (64, 48), (255, 0), False),
    ],
    ids=str,
)
def test_bands(rng, shape, heads, sizes, bounds, reproducible):
    left, right = (max(shape) if x is None else x for x in bounds)
    visible = np.triu(np.tri(*shape, right, dtype=bool), -left)
    check_fast(tokens(rng, shape, heads, sizes, (2,), "bfloat16"), masks.window(*bounds), visible, FUSED, reproducible)


@pytest.mark.parametrize("seed", range(12))
def test_masks_with_one_range_in_a_fixed_order(seed):
    recipes = ["mixed_ids", "lengths", ("causal", "&", "documents"), ("lengths", "&", "open_window")]
    rng = np.random.default_rng(seed)
    shape, offset = tuple(int(length) for length in rng.choice([256, 385, 640, 777], 2)), [0, 37, -150][seed % 3]
    qkv = tokens(rng, shape, [(2, 2), (4, 2)][seed // 6], [(128, 128), (64, 64)][seed // 4 % 2], (2,), "bfloat16")
    check_fast(qkv, *RandomMasks(rng, shape, (2,), q_offset=offset)(recipes[seed % 4]), FUSED, q_offset=offset)


@pytest.mark.parametrize("reproducible", [True, False])
def test_keys_of_one_document_that_lie_far_apart(rng, reproducible):
    """Over 32 tile rows lie between those that visit the first queries. Some are empty, and some queries see no key."""
    q_ids, kv_ids = np.repeat([0, 1, -1, 2], [100, 100, 160, 40]), np.repeat([0, 1, -1, 2, 0], [99, 200, 400, 4300, 99])
    qkv, visible = tokens(rng, (400, 5098), (2, 1), (104, 104), dtype="bfloat16"), q_ids[:, None] == kv_ids
    check_fast(qkv, masks.segments(q_ids, kv_ids), visible & (kv_ids >= 0), FUSED, reproducible)


def test_flagged_keys_in_a_fixed_order(rng):
    flags = (rng.random(640) < 0.5) & (np.arange(640) // 128 != 2)
    qkv = tokens(rng, (640, 640), (2, 2), (128, 128), dtype="bfloat16")
    check_fast(qkv, masks.causal() & masks.tokens(kv=flags), np.tri(640, dtype=bool) & flags, FUSED)


@pytest.mark.parametrize("recipe", ["array", "function", "tokens", ("causal", "|", "prefix")], ids=name_of)
def test_scattered_masks_in_any_order(rng, recipe):
    qkv = tokens(rng, (411, 500), (4, 2), (128, 128), (2,), "bfloat16")
    check_fast(qkv, *RandomMasks(rng, (411, 500), (2,))(recipe), FUSED, reproducible=False)


@pytest.mark.parametrize("density", [0, 0.3])
def test_a_layout_for_each_grouped_head_in_any_order(rng, dynamic, density):
    pattern = Pattern.random(rng, (4, 700, 600), 128, density, dynamic)
    qkv = tokens(rng, (700, 600), (4, 2), (128, 128), dtype="bfloat16")
    check_fast(qkv, masks.blocks(pattern.layout), pattern.entries, FUSED, reproducible=False)


def test_an_overflowed_layout_gives_nan_for_every_gradient(rng):
    def loss(q, k, v, stored):
        layout = jbs.Layout.from_mask(stored, 128, capacity=2)
        return jbs.attention(q, k, v, layout, reproducible=False).astype("float32").sum()

    args = *(x.operand for x in tokens(rng, (384, 384), (2, 2), (128, 128), dtype="bfloat16")), np.eye(3, dtype=bool)
    step = jax.jit(jax.grad(loss, (0, 1, 2)))
    assert fast_kernels(step, *args) == FUSED
    assert all(np.isnan(np.asarray(x, "f")).all() for x in step(*args))


@pytest.mark.parametrize("has_documents", [False, True], ids=["one plan", "a plan for each entry"])
@pytest.mark.parametrize("shared", [[0], [1], [1, 2]], ids=["q", "k", "k and v"])
def test_tokens_that_the_batch_shares(rng, shared, has_documents):
    qkv = tokens(rng, (256, 256), (4, 2) if has_documents else (2, 2), (128, 128), (3,), "float16")
    mask, visible = RandomMasks(rng, (256, 256), (3,))(("causal", "&", "documents")) if has_documents else (None, True)
    check_fast([Input(x.values[0]) if n in shared else x for n, x in enumerate(qkv)], mask, visible, FUSED)


@pytest.mark.parametrize("size", [64, 128])
def test_nan_in_one_token_reaches_only_what_it_touches(rng, size):
    visible = np.triu(np.tri(384, dtype=bool), -100)
    for spoiled in ("q", "k", "v", "cotangent"):
        check_isolated(rng, masks.window(100), visible, (384, 2, size), spoiled, "bfloat16", 160, requiring(FUSED))


@pytest.mark.parametrize("recipe", ["lengths", ("causal", "&", "documents")], ids=name_of)
@pytest.mark.parametrize("size", [64, 128])
def test_nan_in_unused_tokens(rng, recipe, size):
    mask, visible = RandomMasks(rng, (300, 600), (2,))(recipe)
    qkv = tokens(rng, (300, 600), (4, 2), (size, size), (2,), "bfloat16")
    check_with_nan(qkv, mask, np.broadcast_to(visible, (2, 1, 300, 600)), transform=requiring(FUSED))


@pytest.mark.usefixtures("default_promotion")
def test_scores_up_to_1e8(rng):
    for size in (64, 20_480):
        check_large_scores(rng, (256, 2, 128), size, "bfloat16", transform=requiring(FUSED))


@pytest.mark.parametrize(
    "mask",
    [masks.causal, lambda: masks.window(1000), lambda: masks.causal() & masks.segments(np.arange(8000) // 700 % 9)],
    ids=["causal", "window", "documents"],
)
@pytest.mark.parametrize("size", [64, 128])
def test_200_runs_on_the_whole_gpu_give_the_same_bits(mask, size):
    check_repeatable(functools.partial(jbs.attention, mask=mask()), [(8000, 8, size)] * 3, FUSED)
