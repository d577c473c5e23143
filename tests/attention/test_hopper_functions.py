"""Score and mask functions, positions and dropout in Hopper's kernels. Needs a Hopper GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.attention.checks import check_isolated, check_rounded, kept_weights, tokens
from tests.attention.reference import dense_attention
from tests.attention.score_mods import SCORE_MODS, check_score_mod
from tests.attention.test_hopper import ATTENTION, check_fast
from tests.expressions.random_functions import ARRAYS, RandomFunctions
from tests.masks.reference import RandomMasks, name_of, random_positions
from tests.support.hopper import check_repeatable, on, requiring
from tests.support.reference import Input

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_hopper", "default_promotion")]

SHAPES = {"whole": ((384, 512), (128, 128)), "partial": ((300, 411), (64, 64))}


def inputs(rng, tiles, dtype="bfloat16"):
    shape, sizes = SHAPES[tiles]
    return shape, tokens(rng, shape, (4, 2), sizes, (2,), dtype)


@pytest.mark.parametrize("tiles", SHAPES)
@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_functions(rng, name, tiles):
    shape, qkv = inputs(rng, tiles)
    check_score_mod(
        rng, name, qkv, *RandomMasks(rng, shape, (2,))(("window", "&", "lengths")), transform=on(ATTENTION, 4)
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_score_functions(seed):
    rng, fn = np.random.default_rng(seed), RandomFunctions(seed).real(2)
    arrays = {name: rng.normal(size=shape).astype("f") for name, shape in ARRAYS.items()}

    def score_mod(score, b, h, i, j):
        return score + fn(jax.tree.map(jnp.asarray, arrays) | {"score": score, "b": b, "h": h, "i": i, "j": j})

    check_fast(inputs(rng, "partial", "float16")[1], score_mod=score_mod, looseness=4)


@pytest.mark.parametrize("tiles", SHAPES)
def test_the_built_in_terms(rng, tiles):
    shape, qkv = inputs(rng, tiles, "float16")
    options = {
        "softcap": 3.0,
        "scale": -0.1,
        "alibi_slopes": np.float32([0.3, 0.1, 0.01, 0]),
        "q_offset": np.array([9, 100]),
    }
    check_fast(qkv, *RandomMasks(rng, shape, (2,), q_offset=options["q_offset"])("causal"), **options)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("softcap", [20.0, 60.0, 200.0])
def test_scores_that_span_the_whole_cap(rng, softcap, is_causal):
    """Some queries meet the highest scores only after the lowest, some before, and some never."""
    _, (q, k, v) = inputs(rng, "whole")
    q.values[..., 0], k.values[..., 0] = rng.choice([-64, 64], q.values.shape[:-1]), -softcap
    k.values[0, 130:250, :, 0] = softcap
    visible = np.tri(384, 512, dtype=bool) | (not is_causal)

    def ours(v):
        return jbs.attention(q.values, k.values, v, is_causal=is_causal, softcap=softcap)

    def reference(v):
        return dense_attention(q.values.astype(v.dtype), k.values.astype(v.dtype), v, visible, softcap=softcap)[0]

    check_rounded(ours, reference, v, transform=on(ATTENTION - {"attention_dq"}))


@pytest.mark.parametrize("tiles", SHAPES)
@pytest.mark.parametrize(("batch", "dtype"), [((4,), "bfloat16"), ((2, 1), "float32")], ids=str)
def test_a_dense_bias(rng, tiles, batch, dtype):
    shape, qkv = inputs(rng, tiles)
    check_fast(qkv, *RandomMasks(rng, shape)("causal"), bias=Input.random(rng, batch + shape, dtype=dtype).values)


@pytest.mark.parametrize("lowest", [-1e4, -1e30, np.finfo("f").min])
def test_a_bias_that_stands_for_a_mask(rng, lowest):
    """Whole tiles are hidden before a query meets its keys. Row 3 is an even average, and row 4 is empty."""
    bias = np.where(abs(np.arange(384)[:, None] - np.arange(512)) < 50, 0, lowest).astype("f")
    bias[3], bias[4] = np.finfo("f").min, -np.inf
    check_fast(inputs(rng, "whole", "float16")[1], bias=bias)


@pytest.mark.parametrize("tiles", SHAPES)
def test_dropout(rng, tiles):
    shape, sizes = (384, 256) if tiles == "whole" else (300, 256), SHAPES[tiles][1]
    dropout, options = (
        {"dropout_rate": 0.3, "dropout_key": jax.random.key(1)},
        {"softcap": 4.0} if tiles == "partial" else {},
    )
    kept, visible = kept_weights(shape, 4, (2,), **dropout), np.tri(*shape, 40, dtype=bool)
    check_rounded(
        lambda *qkv: jbs.attention(*qkv, is_causal=True, q_offset=40, **dropout, **options),
        lambda *qkv: dense_attention(*qkv, visible, kept=kept, **options)[0],
        *tokens(rng, shape, (4, 2), sizes, (2,), "bfloat16"),
        transform=on(ATTENTION),
    )


@pytest.mark.parametrize("tiles", SHAPES)
@pytest.mark.parametrize(
    ("recipe", "order"),
    [
        ("mod", None),
        ("static_mod", None),
        (("ranges", "|", "ranges"), None),
        (("causal", "&", ("~", "window")), None),
        (("window", "|", "prefix"), "ring"),
        ((("causal", "&", "documents"), "&", "mod"), "shuffled"),
    ],
    ids=lambda x: name_of(x or "rows"),
)
def test_mask_functions_and_positions(rng, recipe, order, tiles):
    shape, qkv = inputs(rng, tiles)
    positions = random_positions(rng, shape, (2,), order) if order else {}
    check_fast(qkv, *RandomMasks(rng, shape, (2,), **positions)(recipe), **positions)


@pytest.mark.parametrize("spoiled", ["q", "k", "v", "cotangent"])
def test_nan_stays_behind_a_score_of_minus_infinity(rng, spoiled):
    def score_mod(score, b, h, i, j):
        return jnp.where(i // 75 == j // 75, jnp.tanh(score), -jnp.inf)

    visible = np.arange(384)[:, None] // 75 == np.arange(384) // 75
    check_isolated(
        rng, None, visible, (384, 2, 128), spoiled, "bfloat16", 160, requiring(ATTENTION), score_mod=score_mod
    )


@pytest.mark.parametrize("name", ["by distance", "graph", "forgetting"])
def test_200_runs_give_the_same_bits(name):
    make, shapes, _ = SCORE_MODS[name]

    def attend(q, k, v, *arrays):
        return jbs.attention(q, k, v, masks.window(700), score_mod=make(*(x.astype("f") for x in arrays)))

    check_repeatable(attend, [(2, 2000, 12, 64)] * 3 + shapes(2, 12, 2000, 2000), ATTENTION)
