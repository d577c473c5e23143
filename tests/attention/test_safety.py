"""Attention with NaN in its inputs, with huge scores, and on layouts that have overflowed or hold garbage."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.attention.checks import check_isolated, check_large_scores, check_rounded, check_with_nan, tokens
from tests.attention.reference import dense_attention
from tests.masks.reference import RandomMasks, name_of
from tests.support.reference import Input, Pattern
from tests.support.safety import check_garbage


@pytest.mark.quick(queries=70, recipe="causal")
@pytest.mark.parametrize(
    "recipe",
    ["lengths", "causal", "mixed_ids", "key_padding", (("window", "|", "blocks"), "&", "lengths")],
    ids=name_of,
)
@pytest.mark.parametrize("queries", [1, 70])
def test_nan_in_unused_tokens(rng, recipe, queries):
    shape = (queries, 200)
    qkv = tokens(rng, shape, sizes=(64, 64), batch=(2,), dtype="bfloat16")
    mask, visible = RandomMasks(rng, shape, (2,), q_offset=40)(recipe)
    check_with_nan(qkv, mask, np.broadcast_to(visible, (2, 1, *shape)), q_offset=40)


@pytest.mark.quick(dynamic=True, block=128)
@pytest.mark.parametrize("block", [16, 128])
def test_nan_in_skipped_blocks(rng, dynamic, block):
    pattern = Pattern(
        np.array([[1, 0, 0], [0, 0, 0], [1, 0, 1]], bool), (block, block), (3 * block - 5,) * 2, 4 if dynamic else None
    )
    visible = (pattern.entries & np.tri(*pattern.shape, dtype=bool))[None]
    check_with_nan(tokens(rng, pattern.shape, (1, 1)), masks.causal() & pattern.layout, visible)


@pytest.mark.slow
@pytest.mark.interpret
def test_nan_in_unused_tokens_with_learned_terms(rng):
    mask, visible = masks.lengths(30, 21), np.outer(np.arange(40) < 30, np.arange(50) < 21)[None]
    learned = Input.random(rng, (2, 40, 50)), Input(np.array(0.3, "f")), Input.random(rng, (2, 3, 16))

    def named(bias, scale, table):
        return {"bias": bias, "scale": scale, "relative": [jbs.Relative(table / 8, np.arange(40), np.arange(50), 0, 2)]}

    check_with_nan(tokens(rng, (40, 50)), mask, visible, *learned, named=named, softcap=5.0)


@pytest.mark.quick(has_sinks=True)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_nan_in_the_cotangent_of_a_query_that_sees_nothing(rng, has_sinks):
    """The gradient of a norm puts it there."""
    mask, visible = masks.lengths(30), np.broadcast_to(np.arange(40)[:, None] < 30, (1, 40, 50))
    learned = [Input.random(rng, (2,))] * has_sinks

    def ours(q, k, v, sinks=None):
        return jnp.linalg.norm(jbs.attention(q, k, v, mask, sinks=sinks), axis=-1)[:30]

    def reference(q, k, v, sinks=None):
        return jnp.linalg.norm(dense_attention(q, k, v, visible, sinks=sinks)[0][:30], axis=-1)

    check_rounded(ours, reference, *tokens(rng, (40, 50)), *learned)


def test_nan_in_a_key_that_is_seen_is_not_hidden():
    k = jnp.zeros((40, 2, 8)).at[20, 0].set(jnp.nan)
    out = jbs.attention(jnp.ones_like(k), k, jnp.ones_like(k), masks.lengths(kv=39), is_causal=True)
    np.testing.assert_array_equal(np.isnan(out).any(-1), np.outer(np.arange(40) >= 20, [True, False]))


def everything(mask=None, bias=None):
    """The results and gradients for a batch of two."""
    q, k, v = jax.random.normal(jax.random.key(0), (3, 2, 40, 2, 8))
    results, pullback = jax.vjp(lambda *qkv: jbs.attention(*qkv, mask, bias=bias, return_lse=True), q, k, v)
    return *results, *pullback(jax.tree.map(jnp.ones_like, results))


def biased(layout):
    return everything(bias=jbs.BlockSparse(jnp.ones((2, 1, layout.capacity, 16, 16)), layout))


OVERFLOWS = {
    "mask": lambda cells: everything(jbs.Layout.from_mask(cells[:, None], 16, shape=(40, 40), capacity=4)),
    "bias": lambda cells: biased(jbs.Layout.from_mask(cells[:, None], 16, shape=(40, 40), capacity=4)),
    "from_fn": lambda cells: everything(
        masks.from_fn(lambda i, j, cells: cells[:, i // 16, j // 16] & ((i + j) % 2 == 0)[None], cells, capacity=4)
    ),
}


@pytest.mark.quick(name="mask")
@pytest.mark.parametrize("name", OVERFLOWS)
def test_overflow_gives_nan_in_that_matrix_alone(name):
    for array in map(np.asarray, jax.jit(OVERFLOWS[name])(np.stack([np.ones((3, 3), bool), np.eye(3, dtype=bool)]))):
        assert np.isnan(array[0]).all()
        assert np.isfinite(array[1]).all()


@pytest.mark.quick(step=everything)
@pytest.mark.parametrize(
    "step", [everything, biased, lambda layout: everything(masks.window(3) | layout)], ids=["mask", "bias", "union"]
)
def test_garbage_in_one_matrix_tables_harms_no_other(rng, step):
    check_garbage(rng, jax.jit(step), Pattern.random(rng, (2, 1, 40, 40), dynamic=True).layout)


def test_extreme_lengths_and_offsets():
    @jax.jit
    def means(n):
        v = jnp.tile(jnp.arange(40.0).reshape(40, 1, 1), (2, 1, 1, 1))
        kinds = (masks.prefix(n), 0), (masks.causal(), n // 4), (masks.window(n, n), 0)
        return [jbs.attention(0 * v, v, v, mask, q_offset=offset)[:, 7, 0, 0] for mask, offset in kinds]

    np.testing.assert_allclose(means(np.array([-(2**31), 2**31 - 1], np.int32)), [[0, 19.5]] * 3, rtol=1e-6)


@pytest.mark.quick(kind="causal", spoiled="v")
@pytest.mark.interpret(dtype="bfloat16", spoiled="v")
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "cotangent"])
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [("documents", "bfloat16", {}), ("documents", "float32", {"softcap": 5.0}), ("causal", "float16", {})],
    ids=["documents", "capped", "causal"],
)
def test_nan_in_one_token_reaches_only_what_it_touches(rng, spoiled, kind, dtype, options):
    ids = np.arange(48) // 18
    mask, visible = (masks.causal(), np.tri(48) > 0) if kind == "causal" else (masks.segments(ids), ids[:, None] == ids)
    check_isolated(rng, mask, visible, (48, 1, 16), spoiled, dtype, **options)


@pytest.mark.thorough
@pytest.mark.quick(dtype="bfloat16", size=20480)
@pytest.mark.interpret(dtype="bfloat16", size=10240)
@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("size", [64, 10_240, 20_480])
@pytest.mark.parametrize(("dtype", "is_causal"), [("float32", False), ("bfloat16", False), ("float16", True)])
def test_scores_up_to_1e8(rng, size, dtype, is_causal):
    check_large_scores(rng, (32, 1, 16), size, dtype, *(masks.causal(), np.tri(32) > 0) if is_causal else ())
