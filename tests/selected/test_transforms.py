"""`selected_attention` and `top_keys` under `jit`, `vmap`, `scan` and `checkpoint`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.selected import reference
from tests.selected.checks import BLOCKS_AND_KEYS, Call, assert_matches, differentiated, normal, whole


def check_transformed(call, transform, visible):
    """`transform` turns causal attention of `(q, k, v, indices)` into a function of the call's arrays."""

    def attend(*arrays):
        latent = {"value_size": call.dout.shape[-1]} if call.v is None else {}
        return jbs.selected_attention(*arrays, block=call.block, is_causal=True, return_lse=True, **latent)

    @jax.jit
    def step(q, k, v, indices, cotangents):
        results, pullback = jax.vjp(lambda *x: transform(attend)(*x, indices), q, k, v)
        return dict(zip(("out", "lse", *"qkv"), (*results, *pullback(cotangents)), strict=True))

    actual = step(call.q, call.k, call.v, call.indices, (call.dout, call.dlse))
    assert_matches({name: x for name, x in actual.items() if x is not None}, call.expected(visible))


CAUSAL = np.tri(21, 45, dtype=bool)


@pytest.mark.quick(route="blocks", axes=(0, None, None, 0))
@pytest.mark.parametrize(
    ("route", "axes"),
    [
        ("blocks", (0, None, None, 0)),
        ("blocks", (None, None, 0, None)),
        ("keys", (None, None, None, 0)),
        ("wide latent", (0, 0, None, None)),
    ],
    ids=str,
)
def test_vmap(rng, route, axes):
    call = Call.on(route, rng, batch=(2,))
    arrays = zip((call.q, call.k, call.v, call.indices), axes, strict=True)
    call.q, call.k, call.v, call.indices = (x[0] if axis is None and x is not None else x for x, axis in arrays)
    check_transformed(call, lambda fn: jax.vmap(fn, axes), CAUSAL)


@pytest.mark.slow
@BLOCKS_AND_KEYS
def test_scan_with_checkpoint(rng, route):
    def scanned(fn):
        return lambda *stacks: jax.lax.map(lambda x: jax.checkpoint(fn)(*x), stacks)

    check_transformed(Call.on(route, rng, batch=(3,)), scanned, CAUSAL)


@pytest.mark.slow
@BLOCKS_AND_KEYS
def test_vmap_of_the_backward_pass_alone(rng, route):
    """This is what `jacrev` does."""
    call = Call.on(route, rng)
    douts, call.dlse = normal(rng, 2, *call.dout.shape), np.zeros_like(call.dlse)
    out, pullback = jax.vjp(
        lambda *x: jbs.selected_attention(*x, call.indices, block=call.block), call.q, call.k, call.v
    )
    for call.dout, *gradients in zip(douts, *jax.vmap(pullback)(douts), strict=True):
        assert_matches({"out": out} | dict(zip("qkv", gradients, strict=True)), call.expected())


@pytest.mark.slow
def test_vmap_over_offsets_masks_and_scales(rng):
    call, sides, scales = Call.on("blocks", rng), np.array([4, 20], np.int32), np.array([0.1, -0.3], np.float32)
    (i, j), (floats, indices, cotangents, _, static) = call.positions, call.arguments()

    def one(side, scale):
        options = {"mask": masks.window(side), "q_offset": side + 3}
        return differentiated(floats | {"scale": scale}, indices, cotangents, options, static)

    results = jax.vmap(one)(sides, scales)
    for n, side in enumerate(sides):
        expected = call.expected((i + 3 <= j) & (j <= i + side + 3), scales[n])
        assert_matches({name: x[n] for name, x in results.items()}, expected)


@pytest.mark.slow
def test_new_indices_masks_and_offsets_do_not_recompile(rng):
    old, new, mask = Call.on("blocks", rng), Call.on("blocks", rng), masks.lengths(kv=30)
    old.run(mask=masks.lengths(kv=40), is_causal=True, q_offset=np.int32(3))
    with jax.no_tracing():
        actual = new.run(mask=mask, is_causal=True, q_offset=np.int32(20))
    i, j = new.positions
    assert_matches(actual, new.expected((j < 30) & (j <= i + 20)))


@pytest.mark.slow
def test_eager_calls_with_new_indices_do_not_recompile(rng, caplog):
    old, new = Call.on("blocks", rng), Call.on("blocks", rng)

    def attend(call):
        return jbs.selected_attention(call.q, call.k, call.v, call.indices, block=16), jbs.top_keys(call.q, call.k, 3)

    attend(old)
    with jax.log_compiles():
        out, _ = attend(new)
    assert "Compiling" not in caplog.text
    assert_matches({"out": out}, new.expected())


@pytest.mark.slow
def test_decoding_in_a_scan_equals_one_prefill(rng):
    q, k, v = whole(rng, 12, 4, 16), whole(rng, 12, 2, 16), normal(rng, 12, 2, 16)

    def attend(q, k, v, offset):
        common = {"is_causal": True, "q_offset": offset}
        return jbs.selected_attention(q, k, v, jbs.top_keys(q, k, 4, local=1, **common), **common)

    def token(caches, inputs):
        caches = [cache.at[inputs[0]].set(x) for cache, x in zip(caches, inputs[2:], strict=True)]
        return caches, attend(inputs[1][None], *caches, inputs[0])[0]

    out = jax.lax.scan(token, [jnp.full_like(k, jnp.nan)] * 2, (np.arange(12), q, k, v))[1]
    assert_matches({"out": out}, {"out": np.asarray(attend(q, k, v, 0))})


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (None, None, 0, None), (None, None, None, 0)], ids=str)
def test_vmap_of_top_keys(rng, axes):
    stacks = whole(rng, 2, 21, 4, 8), whole(rng, 2, 45, 2, 8), whole(rng, 2, 21, 4), np.array([3, 24], np.int32)
    q, k, weights, offsets = given = [x[0] if axis is None else x for x, axis in zip(stacks, axes, strict=True)]

    def select(q, k, weights, offset):
        return jbs.top_keys(q, k, 5, weights=weights, is_causal=True, q_offset=offset, local=2)

    positions = offsets[..., None] + np.arange(21)
    scores = reference.block_scores(q, k, np.arange(45) <= positions[..., None], weights=weights)
    expected = reference.best(*scores, reference.always_kept(positions, 45, 1, local=2), 5)
    np.testing.assert_array_equal(jax.vmap(select, axes)(*given), expected)


@pytest.mark.slow
def test_no_gradient_flows_through_the_selection(rng):
    call = Call.on("keys", rng, batch=(3,))
    call.indices = np.asarray(jbs.top_keys(call.q, call.k, 20, is_causal=True))

    def selecting(attend):
        @jax.checkpoint
        def one(x):
            return attend(*x, jbs.top_keys(*x[:2], 20, is_causal=True, weights=jnp.exp(0 * x[0][..., 0])))

        return lambda q, k, v, _: jax.lax.map(one, (q, k, v))

    check_transformed(call, selecting, CAUSAL)
