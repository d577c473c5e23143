"""Empty sizes, extreme scores, keys that every token selects, and the memory that a call takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.selected.checks import EACH_ROUTE, Call, assert_matches, whole
from tests.selected.reference import wide
from tests.support.compiling import with_gradient

EMPTY = {
    "no queries": {"shape": (0, 45)},
    "no keys": {"shape": (21, 0)},
    "no slots": {"n": 0},
    "no examples": {"batch": (2, 0)},
    "no query heads": {"heads": (0, 2)},
}


@pytest.mark.quick(name="no keys", route="blocks")
@pytest.mark.parametrize("name", EMPTY)
@pytest.mark.parametrize("route", ["blocks", "latent"])
def test_empty_sizes(rng, route, name):
    call = Call.on(route, rng, **EMPTY[name])
    results = call.run(is_causal=True)
    shapes = {"out": call.dout, "lse": call.dlse, "q": call.q, "k": call.k, "v": call.v}
    for name, x in results.items():
        assert x.shape == shapes[name].shape
        assert (x == (-np.inf if name == "lse" else 0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("block", [1, 128])
def test_one_query_and_one_key(rng, block):
    call = Call.random(rng, (1, 1), heads=(1, 1), block=block, n=2)
    call.indices[:] = 0
    call.check()


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
@EACH_ROUTE
def test_huge_scores(rng, route, sign):
    """One channel adds about 1,000 to every score, far beyond the range of `exp`. The softmax does not change."""
    call = Call.on(route, rng)
    call.q[..., -1], call.k[..., -1] = sign * 64, 64 if call.q.shape[-1] < 100 else 384
    actual, expected = call.run(), call.expected()
    for results in (actual, expected):  # That channel's gradients are large sums that cancel.
        results["q"], results["k"] = results["q"][..., :-1], results["k"][..., :-1]
    assert_matches(actual, expected, looseness=20 if call.q.dtype == np.float32 else 1)


@pytest.mark.slow
@EACH_ROUTE
def test_scores_so_far_apart_that_one_key_takes_all_the_weight(rng, route):
    """The products are exact, so the backward pass finds the same scores in whatever order it sums them."""
    call = Call.on(route, rng)
    call.q, call.k = (whole(rng, *x.shape, dtype=x.dtype) for x in (call.q, call.k))
    call.q *= call.q.dtype.type(2**24)
    actual, expected = call.run(), call.expected()
    assert all(np.isfinite(wide(actual[name])).all() for name in "qk")
    assert_matches({name: actual[name] for name in actual.keys() & {"out", "lse", "v"}}, expected)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(("route", "dtype"), [("blocks", "bfloat16"), ("keys", "bfloat16")])
def test_a_key_that_every_token_selects(rng, route, dtype):
    """Its gradient is summed by many programs. The cotangents share a sign, so a sum in 16 bits would stall."""
    call = Call.on(route, rng, (3000, 200), dtype=dtype)
    call.indices[..., 0], call.dout = 3, abs(call.dout)
    call.check()


@pytest.mark.slow
@pytest.mark.parametrize("route", ["blocks", "keys"])
def test_partial_gradients_may_exceed_the_range_of_float16(rng, route):
    """Two tokens give one value gradients of 120,000 and of -120,000, which cancel."""
    call = Call.on(route, rng, (70, 16), heads=(4, 1), dtype="float16")
    call.k[:], call.v[:], call.dout[:], call.indices[:] = 0, 0, 0, 0
    call.dout[0], call.dout[-1], call.dout[30] = 30_000, -30_000, 64
    actual = call.run(mask=jbs.masks.lengths(kv=1))
    np.testing.assert_array_equal(actual["v"][:2, 0, 0], [256, 0])


def temporary_bytes(fn, *arguments):
    return jax.jit(fn).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.once
@pytest.mark.quick(block=1)
@pytest.mark.parametrize("block", [1, 64])
def test_no_buffer_holds_the_keys_of_every_token(block):
    """Gathered keys would take 16 GiB, and the scores of all the keys 64 GiB."""
    q, k = (jax.ShapeDtypeStruct((2**15, heads, 128), jnp.bfloat16) for heads in (16, 1))

    def step(q, k, v, indices):
        return with_gradient(lambda *x: jbs.selected_attention(*x, indices, block=block, is_causal=True))(q, k, v)

    assert temporary_bytes(step, q, k, k, jax.ShapeDtypeStruct((2**15, 1, 2048 // block), jnp.int32)) < 2**31


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize("mask", ["causal", "segments", "from_mod"])
def test_top_keys_stores_no_score_for_every_query_and_key(mask):
    """Even as booleans, those would take 16 GiB."""
    q, k = (jax.ShapeDtypeStruct((2**17, heads, 64), jnp.bfloat16) for heads in (4, 1))

    def select(q, k, ids):
        made = {
            "causal": jbs.masks.causal(),
            "segments": jbs.masks.segments(ids),
            "from_mod": jbs.masks.from_mod(lambda b, h, i, j: ids[i] >= ids[j]),
        }
        return jbs.top_keys(q, k, 64, mask=made[mask], relu=True)

    assert temporary_bytes(select, q, k, jax.ShapeDtypeStruct((2**17,), jnp.int32)) < 2**30
