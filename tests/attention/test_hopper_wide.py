"""Hopper's kernels for heads over 128, against float64 and the portable kernels. Needs a Hopper GPU."""

import jax
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.attention.checks import check_isolated, check_rounded, kept_weights, tokens
from tests.attention.reference import dense_attention
from tests.attention.score_mods import check_score_mod
from tests.attention.test_hopper import ATTENTION, RECIPES, check_fast
from tests.masks.reference import RandomMasks
from tests.support.hopper import check_repeatable, on, requiring
from tests.support.reference import Input, Pattern

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_hopper", "default_promotion")]

EACH_KIND = pytest.mark.parametrize("sizes", [(192, 128), (256, 256), (512, 512)], ids=str)
SIZES = [
    (192, 128),
    (256, 256),
    (512, 512),
    (576, 512),
    (160, 136),
    (64, 256),
    (248, 72),
    (320, 64),
    (40, 400),
    (504, 64),
]


@pytest.mark.parametrize("seed", range(len(SIZES)), ids=map(str, SIZES))
def test_random_shapes_and_masks(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(int(length) for length in rng.choice([256, 257, 320, 384, 500], 2))
    qkv = tokens(rng, shape, [(2, 2), (4, 2)][seed % 2], SIZES[seed], (2,), ["bfloat16", "float16"][seed // 2 % 2])
    check_fast(qkv, *RandomMasks(rng, shape, (2,))(RECIPES[-seed % len(RECIPES)]))


@pytest.mark.parametrize(
    ("block", "sizes", "expected"),
    [(128, (192, 128), ATTENTION), (64, (256, 256), {"attention_dkv"})],
    ids=["128", "64"],
)
def test_a_layout_with_empty_rows(rng, block, sizes, expected):
    pattern = Pattern.random(rng, (4, 512, 384), block, 0.2, True)
    check_fast(tokens(rng, (512, 384), (4, 2), sizes, dtype="bfloat16"), pattern.layout, pattern.entries, expected)


@EACH_KIND
def test_a_bias_a_soft_cap_and_sinks(rng, sizes):
    shape = (300, 416)
    options = {
        "bias": Input.random(rng, (4, *shape), dtype="bfloat16").values,
        "softcap": 3.0,
        "sinks": np.ones(4, "f"),
    }
    check_fast(tokens(rng, shape, (4, 2), sizes, dtype="bfloat16"), *RandomMasks(rng, shape)("causal"), **options)


@EACH_KIND
def test_score_and_mask_functions(rng, sizes):
    qkv = tokens(rng, (300, 411), (4, 2), sizes, (2,), "bfloat16")
    check_score_mod(rng, "by distance", qkv, *RandomMasks(rng, (300, 411), (2,))("mod"), transform=on(ATTENTION, 4))


@EACH_KIND
def test_dropout(rng, sizes):
    dropout = {"dropout_rate": 0.3, "dropout_key": jax.random.key(1)}
    kept = kept_weights((300, 256), 4, (2,), **dropout)
    check_rounded(
        lambda *qkv: jbs.attention(*qkv, **dropout),
        lambda *qkv: dense_attention(*qkv, kept=kept)[0],
        *tokens(rng, (300, 256), (4, 2), sizes, (2,), "bfloat16"),
        transform=on(ATTENTION),
    )


@pytest.mark.parametrize("size", [192, 512])
def test_nan_in_one_token_reaches_only_what_it_touches(rng, size):
    ids = np.arange(384) // 75
    for spoiled in ("k", "v", "cotangent"):
        check_isolated(
            rng,
            masks.segments(ids),
            ids[:, None] == ids,
            (384, 2, size),
            spoiled,
            "bfloat16",
            160,
            requiring(ATTENTION),
        )


@EACH_KIND
def test_200_runs_give_the_same_bits(sizes):
    shapes = [(4300, 4, size) for size in (sizes[0], *sizes)]
    check_repeatable(lambda *qkv: jbs.attention(*qkv, masks.window(700)), shapes, ATTENTION)
