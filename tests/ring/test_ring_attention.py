"""Values and gradients of `ring_attention`, against the dense reference."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from jbs.ops.attention.ring import schedule
from tests.attention.checks import check_rounded, tokens
from tests.attention.reference import dense_attention
from tests.attention.score_mods import SCORE_MODS
from tests.ring.checks import band, check_ring, ring, same_document
from tests.support.ranks import AXIS, on_ranks
from tests.support.reference import TOLERANCE, Input, assert_close

pytestmark = pytest.mark.usefixtures("ranks_axis")
LENGTH = 48
I = np.arange(LENGTH)  # noqa: E741
ORDERS = {"contiguous": None, "zigzag": jbs.zigzag(LENGTH, 4), "shuffled": np.random.default_rng(0).permutation(LENGTH)}
MASKS = {
    "none": (None, lambda i: True),
    "causal": (masks.causal(), band),
    "narrow window": (masks.window(5), lambda i: band(i, 5)),
    "window of two hops": (masks.window(13), lambda i: band(i, 13)),
    "both sides": (masks.window(12, 3), lambda i: band(i, 12, 3)),
    "ahead": (masks.window(0, 24), lambda i: band(i, 0, 24)),
    "own token": (masks.window(0), lambda i: band(i, 0)),
    "prefix": (masks.window(2) | masks.prefix(17), lambda i: band(i, 2) | (i < 17)),
    "complement": (~masks.window(20, 1), lambda i: ~band(i, 20, 1)),
    "from_mod": (masks.from_mod(lambda b, h, i, j: (i + 2 * j) % 5 < 2), lambda i: (i[:, None] + 2 * i) % 5 < 2),
    "from_fn": (masks.from_fn(lambda i, j, n: (i + 2 * j) % n < 2, 5), lambda i: (i[:, None] + 2 * i) % 5 < 2),
}


def qkv(rng, length=LENGTH, heads=(4, 2), sizes=(16, 8), dtype="float32"):
    return tokens(rng, (length, length), heads, sizes, (2,), dtype)


@pytest.mark.quick(name="narrow window", order="contiguous")
@pytest.mark.interpret(name="narrow window", order="contiguous")
@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize("name", MASKS)
def test_masks(rng, name, order):
    (mask, visible), positions = MASKS[name], ORDERS[order]
    check_ring(qkv(rng), mask, visible(I if positions is None else positions), positions=positions)


@pytest.mark.thorough
@pytest.mark.quick(order="zigzag", dtype="float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("order", ORDERS)
def test_packed_documents_with_nan_in_the_padding(rng, order, dtype):
    positions = I if ORDERS[order] is None else ORDERS[order]
    ids = np.stack([np.where(I < 41, I // 17, -1), np.where(I % 20 < 18, I // 20, -1)])[:, positions]
    inputs, visible = qkv(rng, dtype=dtype), band(positions) & same_document(ids)
    for x in inputs:
        x.values[ids < 0] = np.nan

    def reference(*arrays):
        return dense_attention(*(jnp.where(ids[..., None, None] < 0, 0, x) for x in arrays), visible)[0]

    check_rounded(ring(positions=ORDERS[order], ids=ids, is_causal=True), reference, *inputs, looseness=3)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3, 6, 8])
def test_any_number_of_devices(rng, ranks):
    positions = jbs.zigzag(LENGTH, ranks)
    check_ring(qkv(rng), None, band(positions), ranks=ranks, positions=positions, is_causal=True)


@pytest.mark.slow
def test_positions_of_each_example_with_unused_slots(rng):
    positions = np.stack([np.where(I < 40, I, -1), np.where(I % 7, I[::-1] + 100, -1)])
    check_ring(qkv(rng), masks.window(9), band(positions, 9), positions=positions)


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
def test_learned_options(rng, order, check_vma):
    def named(slopes, sinks, scale, cap):
        return {"alibi_slopes": slopes / 16, "sinks": sinks, "scale": scale / 4, "softcap": 2 + cap**2}

    learned = [Input.random(rng, shape) for shape in ((4,), (2, 4), (), ())]
    positions = ORDERS[order]
    setup = {"named": named, "positions": positions, "check_vma": check_vma, "looseness": 8}
    check_ring(qkv(rng), masks.causal(), band(I if positions is None else positions), *learned, **setup)


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_functions_go_by_position(rng, name):
    (make, shapes, _), positions = SCORE_MODS[name], ORDERS["zigzag"]
    learned = [Input.random(rng, shape) for shape in shapes(2, 4, LENGTH, LENGTH)]
    setup = {"named": lambda *arrays: {"score_mod": make(*arrays)}, "positions": positions, "looseness": 4}
    check_ring(qkv(rng), masks.causal(), band(positions), *learned, **setup)


@pytest.mark.slow
def test_masks_with_traced_data(rng):
    starts, groups = rng.integers(LENGTH, size=(2, LENGTH)), rng.integers(2, size=LENGTH)
    visible = (starts[:, None, :, None] <= I) & band(I, 30) & (groups[:, None] == groups)

    def own(q, k, v, starts, groups, left):
        mask = (
            masks.ranges(starts, LENGTH)
            & masks.window(left)
            & masks.from_mod(lambda b, h, i, j: groups[i] == groups[j])
        )
        return jbs.ring_attention(q, k, v, mask, axis_name=AXIS)

    mapped = on_ranks(own, (1, 1, 1, 1, None, None), 1)
    check_rounded(
        lambda *arrays: mapped(*arrays, starts, jnp.asarray(groups), 30),
        lambda *x: dense_attention(*x, visible)[0],
        *qkv(rng),
    )


@pytest.mark.slow
@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_log_sum_exp_and_its_gradient(rng, has_sinks):
    options = {"sinks": np.linspace(-1, 1, 4, dtype=np.float32)} if has_sinks else {}
    ours = ring(is_causal=True, return_lse=True, **options)
    check_rounded(lambda *x: ours(*x)[1], lambda *x: dense_attention(*x, band(I), **options)[1], *qkv(rng))


@pytest.mark.slow
@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_query_that_sees_no_key_gives_zero_and_may_have_any_cotangent(rng, has_sinks):
    ids = np.where(I % 5, 0, -1)
    named = (lambda sinks: {"sinks": sinks}) if has_sinks else (lambda _: {})
    attend = ring(ids=ids, named=named, learned=1, return_lse=True)

    @jax.jit
    def step(*arrays):
        (out, lse), pullback = jax.vjp(attend, *arrays)
        return out, lse, pullback((jnp.where(ids[None, :, None, None] < 0, jnp.nan, out), jnp.zeros_like(lse)))

    out, lse, gradients = jax.device_get(step(*(x.values for x in qkv(rng)), np.ones(4, np.float32)))
    assert not out[:, ids < 0].any() and (lse[:, ids < 0] == (1 if has_sinks else -np.inf)).all()
    assert all(np.isfinite(x).all() for x in gradients)


@pytest.mark.slow
def test_large_scores(rng):
    """The scores are near 2^22 and exact, and the softmax depends only on their small differences."""
    q, k, v, g = (rng.integers(-1, 2, (1, LENGTH, 1, 8)).astype(np.float32) for _ in range(4))
    q[..., 0], k[..., 0] = 2048, 2048

    def step(attend, *arrays):
        out, pullback = jax.vjp(attend, *arrays[:3])
        return out, pullback(arrays[3])[2]

    with jax.enable_x64():
        wide = (x.astype(np.float64) for x in (q, k, v, g))
        expected = jax.device_get(step(lambda *x: dense_attention(*x, band(I), scale=1)[0], *wide))
    for actual, wanted in zip(
        jax.jit(step, static_argnums=0)(ring(is_causal=True, scale=1), q, k, v, g), expected, strict=True
    ):
        assert_close(actual, wanted, 4 * TOLERANCE["float32"], floor=1)


@pytest.mark.slow
@pytest.mark.parametrize("mask", ["causal", "both sides"])
def test_the_backward_pass_in_chunks(rng, monkeypatch, mask):
    monkeypatch.setattr(schedule, "_LEAST_CHUNK", 6)
    jax.clear_caches()
    i, (mask, visible) = np.arange(96), MASKS[mask]
    ids = np.stack([i // 40, i // 70])
    assert schedule.Ring((), 4, (schedule.Leg(1, 3),)).chunks(24) == 4
    check_ring(qkv(rng, 96), mask, visible(i) & same_document(ids), ids=ids)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(0, 16, 2, 8), (2, 0, 2, 8), (2, 4, 2, 8)], ids=["no batch", "no tokens", "one each"]
)
def test_the_smallest_sizes(shape):
    if 0 in shape and jax.device_count() < 4:
        pytest.skip("vmap cannot divide an empty array")
    x = jnp.ones(shape)
    out, gradient = jax.jit(jax.value_and_grad(lambda x: ring(is_causal=True)(x, x, x).sum()))(x)
    assert out == x.size and gradient.shape == shape
    np.testing.assert_allclose(gradient.sum(), x.size, rtol=1e-5)


@pytest.mark.slow
@hypothesis.settings(max_examples=6)
@hypothesis.given(st.integers(2, 8), st.integers(1, 9), st.integers(0, 30), st.integers(0, 30))
def test_any_window_on_contiguous_shards(ranks, share, left, right):
    i, rng = np.arange(ranks * share), np.random.default_rng(0)
    check_ring(qkv(rng, len(i), (1, 1)), masks.window(left, right), band(i, left, right), ranks=ranks)
