"""Attention under layouts of small blocks: graph attention, and the masks that still take tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.attention.checks import check_attention, check_isolated, check_rounded, kept_weights, tokens
from tests.attention.reference import dense_attention
from tests.attention.score_mods import SCORE_MODS, check_score_mod
from tests.graphs.inputs import power_law, skewed
from tests.masks.reference import RandomMasks, name_of
from tests.support.reference import Input, Pattern

SHAPE = (7, 10)


def small_tokens(rng, shape=SHAPE, heads=(2, 1), **options):
    return tokens(rng, shape, heads, (4, 3), **options)


@pytest.mark.quick(block=1, batch=(), dynamic=False)
@pytest.mark.parametrize(
    ("block", "batch", "dtype"), [(1, (), "float32"), ((2, 4), (2,), "bfloat16"), (1, (2, 4), "float32")], ids=str
)
def test_graph_attention(rng, block, batch, dtype, dynamic):
    pattern = skewed(rng, batch + SHAPE, block, dynamic)
    visible = pattern.entries.repeat(2, 0) if batch == (2,) else pattern.entries
    check_attention(small_tokens(rng, heads=(4, 2), batch=batch[:-1], dtype=dtype), pattern.layout, visible)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["causal", "documents", "array", "blocks", "static_mod", ("~", "window")], ids=name_of
)
def test_edges_and_another_mask(rng, recipe, dynamic):
    pattern = Pattern.random(rng, SHAPE, (1, 2), 0.7, dynamic)
    mask, visible = RandomMasks(rng, SHAPE, (2,), 2)(recipe)
    check_attention(small_tokens(rng, batch=(2,)), masks.blocks(pattern.layout) & mask, pattern.entries & visible)


@pytest.mark.slow
@pytest.mark.parametrize(("left", "right", "offset"), [(0, 0, 0), (2, 1, -3)])
def test_a_narrow_window_joins_the_edges(rng, left, right, offset, dynamic):
    pattern, distances = Pattern.random(rng, SHAPE, 1, 0.2, dynamic), np.arange(10) - np.arange(7)[:, None] - offset
    mask, qkv = masks.window(left, right) | pattern.layout, small_tokens(rng)
    check_attention(qkv, mask, pattern.entries | ((-left <= distances) & (distances <= right)), q_offset=offset)
    if offset == 0:
        used = jbs.kernels_used(lambda *qkv: jbs.attention(*qkv, mask), *(x.values for x in qkv), gpu="H100")
        assert used == ["graph_forward_kernel"]


@pytest.mark.slow
def test_either_of_two_graphs(rng, dynamic):
    first, second = (Pattern.random(rng, SHAPE, block, 0.3, dynamic) for block in (1, (4, 2)))
    mask = masks.blocks(first.layout) | (masks.blocks(second.layout) & masks.causal())
    check_attention(small_tokens(rng), mask, first.entries | (second.entries & np.tri(*SHAPE, dtype=bool)))


@pytest.mark.slow
@pytest.mark.interpret(is_complement=False, dynamic=True)
@pytest.mark.parametrize("is_complement", [False, True])
def test_a_mask_that_reaches_beyond_the_edges_takes_tiles(rng, is_complement, dynamic):
    pattern = Pattern.random(rng, (20, 30), (1, 2), 0.1, dynamic)
    edges, causal = masks.blocks(pattern.layout), np.tri(20, 30, dtype=bool)
    mask, visible = (~edges, ~pattern.entries) if is_complement else (edges | masks.causal(), pattern.entries | causal)
    check_attention(small_tokens(rng, (20, 30), (1, 1)), mask, visible)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mod(rng, default_promotion, name):
    pattern = Pattern.random(rng, SHAPE, (2, 1), 0.6, dynamic=True)
    check_score_mod(rng, name, small_tokens(rng, batch=(2,)), pattern.layout, pattern.entries)


@pytest.mark.slow
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("slope", [None, 0.3])
def test_a_score_mod_that_ignores_the_score(rng, slope, has_sinks):
    def score_mod(score, b, h, i, j):
        return jnp.float32(1) if slope is None else slope * j.astype(np.float32)

    pattern, sinks = skewed(rng, SHAPE, 2), np.zeros(2, np.float32) if has_sinks else None
    check_attention(small_tokens(rng), pattern.layout, pattern.entries, score_mod=score_mod, sinks=sinks)


@pytest.mark.slow
def test_every_option_with_the_log_sum_exp(rng, dynamic):
    pattern = skewed(rng, SHAPE, 1, dynamic)
    learned = [Input.random(rng, shape) for shape in ((2,), (2,), (1, 10))]
    places = {"q_positions": rng.permutation(7).astype(np.int32) - 1, "kv_positions": np.arange(10, dtype=np.int32)}

    def joined(attend, q, k, v, sinks, slopes, bias):
        out, lse = attend(q, k, v, sinks=sinks, alibi_slopes=slopes, bias=bias, softcap=2.0, scale=-0.7, **places)
        return out + lse[..., None]

    check_rounded(
        lambda *x: joined(lambda *qkv, **options: jbs.attention(*qkv, pattern.layout, return_lse=True, **options), *x),
        lambda *x: joined(lambda *qkv, **options: dense_attention(*qkv, pattern.entries, **options), *x),
        *small_tokens(rng),
        *learned,
    )


@pytest.mark.slow
def test_a_node_with_no_edge_gives_zero(rng, default_promotion):
    pattern, (q, k, v) = skewed(rng, SHAPE), (x.values for x in small_tokens(rng))
    (out, lse), pullback = jax.vjp(lambda *qkv: jbs.attention(*qkv, pattern.layout, return_lse=True), q, k, v)
    assert (out[0] == 0).all() and (lse[0] == -np.inf).all()
    np.testing.assert_allclose(lse, dense_attention(q, k, v, pattern.entries)[1], atol=1e-5)
    cotangents = tuple(jnp.ones_like(x).at[0].set(np.nan) for x in (out, lse))
    assert all(np.isfinite(x).all() for x in pullback(cotangents))


@pytest.mark.slow
@pytest.mark.parametrize("mask", ["the same edges", "other edges", "none"])
def test_a_bias_on_the_edges(rng, mask, dynamic):
    bias = Input.random(rng, (2, *SHAPE), Pattern.random(rng, SHAPE, 1, 0.5, dynamic))
    edges = {"the same edges": bias.pattern, "other edges": skewed(rng, SHAPE), "none": None}[mask]
    check_attention(small_tokens(rng), edges and edges.layout, edges is None or edges.entries, learned={"bias": bias})


@pytest.mark.slow
def test_dropout_drops_the_weights_that_dense_attention_does(rng):
    pattern, dropout = skewed(rng, SHAPE), {"dropout_rate": 0.4, "dropout_key": jax.random.key(1)}
    kept = kept_weights(SHAPE, 2, (), **dropout)
    check_rounded(
        lambda *qkv: jbs.attention(*qkv, pattern.layout, **dropout),
        lambda *qkv: dense_attention(*qkv, pattern.entries, kept=kept)[0],
        *small_tokens(rng),
    )


@pytest.mark.slow
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "cotangent"])
def test_nan_crosses_no_edge_that_the_mask_hides(rng, spoiled):
    pattern, ids = Pattern.random(rng, (8, 8), 2, 0.8), np.arange(8) // 3
    pattern.mask |= np.eye(4, dtype=bool)
    visible = pattern.entries & (ids[:, None] == ids)
    check_isolated(rng, masks.segments(ids) & pattern.layout, visible, (8, 1, 4), spoiled, token=3)


@pytest.mark.slow
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "cotangent"])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_nan_crosses_no_edge_whose_score_is_minus_infinity(rng, has_sinks, spoiled):
    pattern, ids = Pattern.random(rng, (8, 8), 2, 0.8), np.arange(8) // 3
    pattern.mask |= np.eye(4, dtype=bool)
    is_seen = ids[:, None] == ids
    options = {"score_mod": lambda x, b, h, i, j: jnp.where(i // 3 == j // 3, jnp.tanh(x), -jnp.inf)}
    options["sinks"] = np.zeros(2, "f") if has_sinks else None

    def in_a_scan(step):
        return jax.jit(lambda *x: [y[1] for y in jax.lax.map(lambda x: step(*x), [jnp.stack([y, y]) for y in x])])

    check_isolated(
        rng, pattern.layout, pattern.entries & is_seen, (8, 2, 4), spoiled, token=3, transform=in_a_scan, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_causal", [False, True])
def test_an_overflowed_graph_gives_nan(is_causal):
    @jax.jit
    def attend(edges):
        layout = jbs.Layout.from_mask(edges[:, None], 1, capacity=5)
        return jbs.attention(*[jnp.ones((2, 4, 1, 2))] * 3, layout, is_causal=is_causal, return_lse=True)

    for result in attend(np.stack([np.ones((4, 4), bool), np.eye(4, dtype=bool)])):
        assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()


@pytest.mark.slow
@pytest.mark.large
def test_a_graph_too_large_for_tiles(rng):
    matrix = power_law(rng, 200_000, 600_000)
    q, k, v = rng.normal(size=(3, 200_000, 1, 4)).astype(np.float32)
    out = jax.jit(jbs.attention)(q, k, v, jbs.from_scipy(matrix, capacity=matrix.nnz).layout)
    rows, columns = matrix.tocoo().coords
    matrix.data = np.exp((q[rows, 0].astype(np.float64) * k[columns, 0]).sum(-1) / 2)
    np.testing.assert_allclose(out[:, 0], matrix @ v[:, 0] / np.maximum(matrix.sum(1), 1e-99)[:, None], atol=2e-5)
