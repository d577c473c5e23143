"""NaN in unused tokens, overflow, tables of garbage and bad arguments."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_twin import check_rounded, dense_attention, tokens
from mask_twins import Twins, name_of
from reference import TOLERANCE, Input, Pattern, assert_close
from test_safety import check_garbage

import jbs
from jbs import masks


def check_with_nan(qkv, mask, visible, *learned, named=dict, transform=jax.jit, **options):
    """Puts NaN in the keys and values that no query sees, and in the queries that see no key.

    `named` makes keyword arguments of the `learned` values.
    """
    is_used = [visible.any((-3, axis))[..., None, None] for axis in (-1, -2, -2)]
    assert not is_used[1].all()
    for x, used in zip(qkv, is_used, strict=True):
        x.values[np.broadcast_to(~used, x.values.shape)] = np.nan

    def ours(q, k, v, *values):
        return jbs.attention(q, k, v, mask, **named(*values), **options)

    def twin(q, k, v, *values):
        cleared = (jnp.where(used, x, 0) for x, used in zip((q, k, v), is_used, strict=True))
        return dense_attention(*cleared, visible, **named(*values), **options)[0]

    check_rounded(ours, twin, *qkv, *learned, transform=transform)


@pytest.mark.parametrize(
    "recipe",
    ["lengths", "causal", "mixed_ids", "key_padding", (("window", "|", "blocks"), "&", "lengths")],
    ids=name_of,
)
@pytest.mark.parametrize("queries", [1, 70])
def test_nan_in_unused_tokens(rng, recipe, queries):
    shape = (queries, 200)
    qkv = tokens(rng, shape, sizes=(64, 64), batch=(2,), dtype="bfloat16")
    mask, visible = Twins(rng, shape, (2,), q_offset=40)(recipe)
    check_with_nan(qkv, mask, np.broadcast_to(visible, (2, 1, *shape)), q_offset=40)


@pytest.mark.parametrize("block", [16, 128])
def test_nan_in_skipped_blocks(rng, dynamic, block):
    pattern = Pattern(
        np.array([[1, 0, 0], [0, 0, 0], [1, 0, 1]], bool), (block, block), (3 * block - 5,) * 2, 4 if dynamic else None
    )
    visible = (pattern.entries & np.tri(*pattern.shape, dtype=bool))[None]
    check_with_nan(tokens(rng, pattern.shape, (1, 1)), masks.causal() & pattern.layout, visible)


def test_nan_in_unused_tokens_with_learned_terms(rng):
    mask, visible = masks.lengths(30, 21), np.outer(np.arange(40) < 30, np.arange(50) < 21)[None]
    learned = Input.random(rng, (2, 40, 50)), Input(np.array(0.3, "f")), Input.random(rng, (2, 3, 16))

    def named(bias, scale, table):
        return {"bias": bias, "scale": scale, "relative": [jbs.Relative(table / 8, np.arange(40), np.arange(50), 0, 2)]}

    check_with_nan(tokens(rng, (40, 50)), mask, visible, *learned, named=named, softcap=5.0)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_nan_in_the_cotangent_of_a_query_that_sees_nothing(rng, has_sinks):
    """The gradient of a norm puts it there."""
    mask, visible = masks.lengths(30), np.broadcast_to(np.arange(40)[:, None] < 30, (1, 40, 50))
    learned = [Input.random(rng, (2,))] * has_sinks

    def ours(q, k, v, sinks=None):
        return jnp.linalg.norm(jbs.attention(q, k, v, mask, sinks=sinks), axis=-1)[:30]

    def twin(q, k, v, sinks=None):
        return jnp.linalg.norm(dense_attention(q, k, v, visible, sinks=sinks)[0][:30], axis=-1)

    check_rounded(ours, twin, *tokens(rng, (40, 50)), *learned)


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


@pytest.mark.parametrize("name", OVERFLOWS)
def test_overflow_gives_nan_in_that_matrix_alone(name):
    for array in map(np.asarray, jax.jit(OVERFLOWS[name])(np.stack([np.ones((3, 3), bool), np.eye(3, dtype=bool)]))):
        assert np.isnan(array[0]).all()
        assert np.isfinite(array[1]).all()


@pytest.mark.parametrize(
    "step", [everything, biased, lambda layout: everything(masks.window(3) | layout)], ids=["mask", "bias", "union"]
)
def test_garbage_in_one_matrix_tables_harms_no_other(rng, step):
    check_garbage(rng, jax.jit(step), Pattern.random(rng, (2, 1, 40, 40), dynamic=True).layout)


def test_extreme_lengths_and_offsets():
    @jax.jit
    def means(n):
        v = jnp.tile(jnp.arange(40.0).reshape(40, 1, 1), (2, 1, 1, 1))
        kinds = (masks.prefix(n), 0), (masks.causal(), n), (masks.window(n, n), 0)
        return [jbs.attention(0 * v, v, v, mask, q_offset=offset)[:, 7, 0, 0] for mask, offset in kinds]

    np.testing.assert_allclose(means(np.array([-(2**31), 2**31 - 1], np.int32)), [[0, 19.5]] * 3, rtol=1e-6)


def attend(mask=None, q=(32, 4, 8), k=(48, 2, 8), v=None, dtype="float32", **options):
    return lambda: jbs.attention(jnp.ones(q), jnp.ones(k, dtype), jnp.ones(v or k), mask, **options)


def relative(table=(4, 3, 8), queries=32, low=0, **options):
    return attend(relative=jbs.Relative(np.ones(table, "f"), np.arange(queries), np.arange(48), low, 2, **options))


FULL = jbs.Layout.full((16, 16), 16)
CASES = [
    (
        attend(jbs.Layout.full((1024, 1024), 128), (1024, 1, 8), (512, 1, 8)),
        ValueError,
        r"\(1024, 512\).*\(1024, 1024\)",
    ),
    (attend(np.ones((32, 32), bool)), ValueError, r"ending in \(32, 48\), got shape \(32, 32\)"),
    (attend(np.ones((3, 32, 48), bool)), ValueError, "head axis of the mask must have size 1 or 4, got 3"),
    (attend(np.ones((32, 48), "f")), TypeError, "mask must be boolean"),
    (attend(masks.causal), TypeError, "mask must be a mask from jbs.masks.*got function"),
    (attend(masks.segments(np.arange(32))), ValueError, "needs kv_ids"),
    (attend(masks.segments(np.arange(32), np.arange(40))), ValueError, r"kv_ids must be \[..., 48\]"),
    (attend(masks.prefix([1, 2, 3]), q=(2, 32, 4, 8)), ValueError, r"has \(2,\), the mask has \(3,\)"),
    (attend(masks.from_fn(lambda i, j: i - j)), TypeError, "must return booleans, got int32"),
    (
        attend(masks.from_fn(lambda i, j: i < j, capacity=1)),
        ValueError,
        "2 partial 16 x 16 tiles, more than capacity=1",
    ),
    (attend(k=(48, 3, 8)), ValueError, "the 3 heads of k must divide the 4 heads of q"),
    (attend(k=(48, 2, 4)), ValueError, "the same head size"),
    (attend(v=(40, 2, 8)), ValueError, "the same numbers of tokens and heads"),
    (attend(v=(48, 2, 257)), ValueError, "from 1 to 256"),
    (attend(q=(32, 8)), ValueError, r"\[..., tokens, heads, head size\]"),
    (attend(dtype="bfloat16"), TypeError, "one dtype, got float32, bfloat16 and float32"),
    (attend(dropout_rate=0.1), ValueError, "needs a dropout_key"),
    (attend(dropout_rate=0.1, dropout_key=0), TypeError, "dropout_key must be one PRNG key"),
    (attend(dropout_rate=0.1, dropout_key=np.ones((3, 2), np.uint32)), TypeError, "must be one PRNG key"),
    (attend(masks.causal(), q=(2, 32, 4, 8), q_offset=[1, 2, 3]), ValueError, r"has \(2,\), q_offset has \(3,\)"),
    (attend(masks.lengths(kv=np.ones((3, 1), int)), q=(3, 32, 4, 8)), ValueError, r"mask has batch shape \(3, 1\)"),
    (attend(q=(3, 32, 4, 8), q_offset=np.ones((3, 1), int)), ValueError, r"q_offset has batch shape \(3, 1\)"),
    (attend(masks.causal(), q=(7, 4, 8), q_offset=np.arange(7)), ValueError, r"add an axis to the \(\) of q"),
    (attend(masks.window(np.arange(32))), ValueError, r"the mask has batch shape \(32,\)"),
    (attend(np.ones((3, 1, 32, 48), bool)), ValueError, r"the mask has batch shape \(3,\)"),
    (relative(kv_valid=np.ones((3, 48), bool)), ValueError, "kv_valid has batch shape"),
    (
        lambda: jbs.softmax(jbs.to_sparse(jnp.ones((3, 16, 16)), FULL), where=masks.prefix([1, 2, 3])),
        ValueError,
        "where has",
    ),
    (attend(functools.reduce(operator.or_, map(masks.window, range(1500)))), ValueError, "over 64 terms"),
    (
        lambda: functools.reduce(lambda m, n: m & masks.causal() | masks.window(n), range(1500), FULL),
        ValueError,
        "64 terms",
    ),
    (attend(dtype="complex64"), TypeError, "k must be float32.*real and imaginary parts apart"),
    (attend(dropout_rate=1.0), ValueError, "at least 0 and below 1"),
    (attend(q_offset=0.5), TypeError, "q_offset must be integers"),
    (attend(q_offset=2**30), ValueError, "q_offset must be within"),
    (attend(softcap=0), ValueError, "softcap must be positive"),
    (attend(scale=np.ones(4)), TypeError, "scale must be a real scalar"),
    (attend(sinks=np.ones(2)), ValueError, r"sinks must be \[..., 4\]"),
    (attend(alibi_slopes=np.ones((4, 1, 1))), ValueError, r"heads of q last, got shape \(4, 1, 1\)"),
    (attend(bias=np.ones((48, 32))), ValueError, "bias must broadcast"),
    (attend(bias=np.ones((32, 48), bool)), TypeError, "belongs in mask="),
    (relative(table=(4, 4, 8)), ValueError, r"\(4, 3, 8\), got \(4, 4, 8\)"),
    (relative(queries=31), ValueError, r"q_positions must be \[..., 32\]"),
    (relative(low=3), ValueError, "low <= high"),
    (relative(kv_valid=np.ones(48)), TypeError, "kv_valid must be boolean"),
    (lambda: masks.window(-1), ValueError, "left must not be negative"),
    (lambda: masks.window((3, 2)), TypeError, r"write window\(\*pair\)"),
    (lambda: masks.from_fn(lambda i, j, a: a[i] == a[j], np.array([1, 2**32 + 1])), ValueError, "data must fit int32"),
    (lambda: masks.segments(np.array([2**40])), ValueError, "must fit int32"),
    (lambda: masks.tokens(np.arange(4)), TypeError, "q must be boolean"),
    (lambda: masks.causal() and masks.window(1), TypeError, r"combine masks with & and \|"),
    (lambda: jax.jit(lambda n: masks.prefix(n).to_layout((32, 32), 16))(3), TypeError, "capacity"),
    (
        lambda: jax.grad(lambda x: jax.grad(lambda x: jbs.attention(x, x, x).sum())(x).sum())(jnp.ones((2, 1, 2))),
        NotImplementedError,
        "no second derivative",
    ),
]


@pytest.mark.once
@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        jax.make_jaxpr(call)()


def check_isolated(rng, mask, visible, shape, spoiled, dtype="float32", token=21, transform=jax.jit, **options):
    """With NaN or an infinity in one token of one array, all that the token does not touch keeps its value."""
    arrays = {name: Input.random(rng, shape, dtype=dtype).values for name in ("q", "k", "v", "cotangent")}

    def step(q, k, v, cotangent):
        out, pullback = jax.vjp(lambda *qkv: jbs.attention(*qkv, mask, **options), q, k, v)
        return out, *pullback(cotangent)

    step = transform(step)
    expected, is_token = step(*arrays.values()), np.arange(len(visible)) == token
    queries = visible[:, token] if spoiled in "kv" else is_token
    keys = visible[queries].any(0)
    touched = queries & (spoiled != "cotangent"), queries, keys, keys & (spoiled != "v")
    for value in (np.nan, np.inf):
        arrays[spoiled][token, :, 3] = value
        results = step(*arrays.values())
        for result, clean, is_touched in zip(results, expected, touched, strict=True):
            assert_close(np.asarray(result)[~is_touched], np.asarray(clean)[~is_touched], 4 * TOLERANCE[dtype])
            assert value == np.inf or np.isnan(np.asarray(result, "f")[is_touched]).any((1, 2)).all()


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


def check_large_scores(rng, shape, size, dtype, mask=None, visible=True, transform=jax.jit, **options):
    """Every score is near `size**2 / 4`, and exact in float32. The softmax depends only on their small differences."""
    q, k, v, g = (rng.integers(-1, 2, shape).astype(jnp.dtype(dtype)) for _ in range(4))
    q[..., 0], k[..., 0] = size, size
    q[..., 1:] *= 2 ** max(int(np.log2(size**2)) - 23, 0)
    k[..., 4:] = 0  # Few terms, so that the tensor cores do not round their sum.

    def step(attend, q, k, v, g):
        out, pullback = jax.vjp(attend, q, k, v)
        dq, dk, dv = pullback(g)
        return out, dq[..., 1:], dk[..., 1:], dv  # The first feature's gradient is only a rounding error times `size`.

    def ours(*arrays):
        return step(lambda *qkv: jbs.attention(*qkv, mask, scale=0.25, **options), *arrays)

    with jax.enable_x64():
        wide = (x.astype(np.float64) for x in (q, k, v, g))
        expected = jax.device_get(step(lambda *qkv: dense_attention(*qkv, visible, scale=0.25)[0], *wide))
    for actual, wanted in zip(transform(ours)(q, k, v, g), expected, strict=True):
        tolerance = 4 * TOLERANCE[dtype] * np.abs(wanted).max()
        np.testing.assert_allclose(np.asarray(actual, np.float64), wanted, rtol=0, atol=tolerance)


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("size", [64, 10_240, 20_480])
@pytest.mark.parametrize(("dtype", "is_causal"), [("float32", False), ("bfloat16", False), ("float16", True)])
def test_scores_up_to_1e8(rng, size, dtype, is_causal):
    check_large_scores(rng, (32, 1, 16), size, dtype, *(masks.causal(), np.tri(32) > 0) if is_causal else ())
