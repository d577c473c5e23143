"""Hopper's kernels for attention, against float64 and the portable kernels. Needs a Hopper GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jbs
from jbs import masks
from tests.attention.checks import check_isolated, check_large_scores, check_rounded, check_with_nan, tokens
from tests.attention.reference import dense_attention
from tests.masks.reference import RandomMasks, name_of
from tests.support.hopper import check_bad_layouts, check_repeatable, fast_kernels, on, requiring
from tests.support.reference import Input, Pattern, assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_hopper")]


ATTENTION = {"attention", "attention_dq", "attention_dkv"}


def check_fast(qkv, mask=None, visible=True, expected=ATTENTION, reproducible=True, looseness=2, **options):
    def ours(q, k, v):
        return jbs.attention(q, k, v, mask, reproducible=reproducible, **options)

    def reference(q, k, v):
        return dense_attention(q, k, v, visible, **options)[0]

    check_rounded(ours, reference, *qkv, looseness=looseness, transform=on(expected, looseness))


RECIPES = [
    "causal",
    "window",
    "open_window",
    "mixed_ids",
    "lengths",
    ("causal", "&", "documents"),
    ("causal", "|", "prefix"),
    (("window", "&", "documents"), "&", "lengths"),
]


@pytest.mark.parametrize("seed", range(2 * len(RECIPES)))
def test_attention_over_random_shapes_and_masks(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(int(length) for length in rng.choice([256, 257, 320, 384, 500, 511, 777], 2))
    sizes = [(128, 128), (64, 64), (128, 64), (64, 128), (80, 40)][seed % 5]
    heads, offset = [(2, 2), (4, 2), (3, 1)][seed % 3], int(rng.choice([0, 0, 37, -150]))
    qkv = tokens(rng, shape, heads, sizes, (2,), ["bfloat16", "float16"][seed // len(RECIPES)])
    check_fast(qkv, *RandomMasks(rng, shape, (2,), q_offset=offset)(RECIPES[seed % len(RECIPES)]), q_offset=offset)


@pytest.mark.parametrize(
    ("block", "size", "expected"),
    [
        (128, 128, ATTENTION),
        ((256, 128), 64, ATTENTION),
        (64, 64, {"attention", "attention_dq"}),
        ((128, 64), 128, {"attention"}),
    ],
    ids=["128", "256x128", "64", "128x64"],
)
def test_attention_under_a_layout_for_each_grouped_head(rng, dynamic, block, size, expected):
    shape = (700, 600) if dynamic else (768, 512)
    pattern = Pattern.random(rng, (4, *shape), block, 0.4, dynamic)
    causal = np.tri(*shape, dtype=bool) if dynamic else True
    qkv, mask = tokens(rng, shape, (4, 2), (size, size), dtype="bfloat16"), masks.blocks(pattern.layout)
    check_fast(qkv, mask & masks.causal() if dynamic else mask, pattern.entries & causal, expected)


@pytest.mark.parametrize("stored", [0, 1], ids=["empty", "one block"])
def test_attention_with_next_to_nothing_to_do(rng, dynamic, stored):
    pattern = Pattern(np.arange(9).reshape(3, 3) == 8 * stored - 1, (128, 128), (384, 384), 2 if dynamic else None)
    check_fast(tokens(rng, pattern.shape, (2, 2), (128, 128), dtype="bfloat16"), pattern.layout, pattern.entries)


@pytest.mark.parametrize(
    ("recipe", "shape", "size"),
    [
        ("array", (300, 411), 64),
        ("function", (384, 512), 128),
        (("causal", "&", "tokens"), (300, 411), 128),
        (("key_padding", "&", ("~", "array")), (257, 384), 256),
    ],
    ids=str,
)
def test_boolean_arrays(rng, recipe, shape, size):
    check_fast(tokens(rng, shape, (4, 2), (size, size), (2,), "bfloat16"), *RandomMasks(rng, shape, (2,))(recipe))


def test_scores_that_keep_rising(rng):
    """The running row maximum lags behind them, and the weights must not pass float16's range."""
    q, k, v = tokens(rng, (256, 2048), (2, 2), (64, 64), dtype="float16")
    q.values[..., 0], k.values[..., 0] = np.linspace(0, 8, 256)[:, None], np.linspace(-10, 10, 2048)[:, None]
    check_fast([q, k, v], scale=0.25, looseness=8)  # The first feature of `dq` is a small sum of large terms.


def test_sinks_and_the_log_sum_exp(rng):
    shape = (300, 400)
    mask, visible = RandomMasks(rng, shape, (2,))(("causal", "&", "lengths"))

    def joined(out, lse):
        return out + lse[..., None].astype(out.dtype) / 4

    def ours(q, k, v, sinks):
        return joined(*jbs.attention(q, k, v, mask, sinks=sinks, return_lse=True))

    def reference(q, k, v, sinks):
        return joined(*dense_attention(q, k, v, visible, sinks=sinks))

    qkv = tokens(rng, shape, (4, 2), (64, 64), (2,), "float16")
    check_rounded(ours, reference, *qkv, Input.random(rng, (4,), dtype="float16"), transform=on(ATTENTION))


@pytest.mark.parametrize("has_sinks", [False, True])
def test_nan_in_the_cotangent_of_a_query_that_sees_nothing(rng, has_sinks):
    options = {"sinks": np.zeros(2, "f")} if has_sinks else {}
    qkv = [x.operand for x in tokens(rng, (300, 300), (2, 2), (64, 64), dtype="bfloat16")]

    def gradients(g):
        return jax.vjp(lambda *qkv: jbs.attention(*qkv, masks.lengths(200), **options), *qkv)[1](g)

    g, step = jnp.ones_like(qkv[0]), jax.jit(gradients)
    assert fast_kernels(step, g) == ATTENTION
    for actual, expected in zip(step(g.at[200:].set(jnp.nan)), step(g), strict=True):
        assert_close(actual, np.asarray(expected, np.float64))


@pytest.mark.parametrize("recipe", ["lengths", ("causal", "&", "documents"), "causal"], ids=name_of)
@pytest.mark.parametrize("size", [64, 128])
def test_nan_in_unused_tokens(rng, recipe, size):
    shape = (300, 600)
    mask, visible = RandomMasks(rng, shape, (2,))(recipe)
    qkv = tokens(rng, shape, (4, 2), (size, size), (2,), "bfloat16")
    check_with_nan(qkv, mask, np.broadcast_to(visible, (2, 1, *shape)), transform=on(ATTENTION))


@pytest.mark.parametrize("spoiled", ["q", "k", "v", "cotangent"])
@pytest.mark.parametrize("kind", ["documents", "causal"])
def test_nan_in_one_token_reaches_only_what_it_touches(rng, spoiled, kind):
    ids = np.arange(384) // 75
    mask, visible = (
        (masks.segments(ids), ids[:, None] == ids) if kind == "documents" else (masks.causal(), np.tri(384) > 0)
    )
    check_isolated(rng, mask, visible, (384, 2, 128), spoiled, "bfloat16", 160, requiring(ATTENTION))


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("size", [64, 20_480])
def test_scores_up_to_1e8(rng, size):
    check_large_scores(rng, (256, 2, 128), size, "float16", transform=requiring(ATTENTION))


@pytest.mark.parametrize(("shape", "size"), [((197, 197), 64), ((130, 128), 128), ((700, 250), 48)], ids=str)
def test_short_sequences(rng, shape, size):
    check_fast(tokens(rng, shape, (4, 2), (size, size), (3,), "bfloat16"), *RandomMasks(rng, shape, (3,))("lengths"))


@pytest.mark.parametrize(("shared", "expected"), [(0, ATTENTION - {"attention_dq"}), (1, ATTENTION)], ids=["q", "k"])
def test_tokens_that_the_batch_shares(rng, shared, expected):
    qkv = tokens(rng, (256, 256), (2, 2), (128, 128), (3,), "bfloat16")
    qkv[shared] = Input(qkv[shared].values[0])
    check_fast(qkv, expected=expected)


def test_attention_under_transformations(rng):
    """A mapped cotangent, a scan that recomputes, and `shard_map`."""
    q, k, v = (x.operand for x in tokens(rng, (256, 256), (2, 2), (64, 64), dtype="float16"))
    ids = np.arange(256, dtype=np.int32) // np.array([[50], [300], [99]], np.int32)
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))

    def layers(q, k, v):
        layer = jax.checkpoint(lambda x, ids: (x + jbs.attention(x, k, v, masks.segments(ids)), None))
        return jax.lax.scan(layer, q, ids)[0]

    def step(q, k, v):
        sharded = jax.shard_map(layers, mesh=mesh, in_specs=jax.P(None, "x"), out_specs=jax.P(None, "x"))
        return jax.vmap(jax.vjp(sharded, q, k, v)[1])(jnp.stack([k, v]))

    on(ATTENTION)(step)(q, k, v)


def attend_with(layout):
    qkv = jax.random.normal(jax.random.key(0), (3, 2, 512, 2, 64), jnp.bfloat16)
    results, pullback = jax.vjp(lambda *qkv: jbs.attention(*qkv, layout, is_causal=True, return_lse=True), *qkv)
    return *results, *pullback(jax.tree.map(jnp.ones_like, results))


def bounded_attention(qkv, left, right, queries, keys, offset):
    """Compiled once, since its bounds are traced."""
    mask = masks.window(left, right) & masks.lengths(queries, keys)
    out, pullback = jax.vjp(lambda *qkv: jbs.attention(*qkv, mask, q_offset=offset), *qkv)
    return out, pullback(qkv[0])


@settings(max_examples=25)
@given(st.tuples(*[st.integers(0, 700)] * 4, st.integers(-700, 700)))
def test_any_window_and_lengths(bounds):
    qkv = jax.random.normal(jax.random.key(0), (3, 650, 2, 64), jnp.bfloat16)
    on(ATTENTION)(bounded_attention)(qkv, *bounds)


@pytest.mark.parametrize(
    ("block", "expected"), [(128, ATTENTION), (64, {"attention", "attention_dq"})], ids=["128", "64"]
)
def test_overflow_and_tables_of_garbage_harm_no_other_matrix(rng, block, expected):
    check_bad_layouts(rng, attend_with, block, expected)


def test_200_runs_on_the_whole_gpu_give_the_same_bits(rng, monkeypatch):
    monkeypatch.setattr("jbs.ops.attention.hopper_config.FUSED_LENGTH", 8192)  # The fused kernel has its own test.
    ids = jnp.asarray(rng.random(8000) < 1 / 700).cumsum(dtype=jnp.int32)
    check_repeatable(
        lambda *qkv: jbs.attention(*qkv, masks.segments(ids), is_causal=True), [(8000, 8, 128)] * 3, ATTENTION
    )
