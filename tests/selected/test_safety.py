"""Indices may hold anything, and what a token does not see reaches none of its results."""

import dataclasses

import jax
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.selected.checks import EACH_ROUTE, Call, assert_matches, assert_same_bits
from tests.selected.reference import wide

POISONS = np.nan, np.inf, -np.inf


@pytest.mark.quick(route="blocks")
@pytest.mark.quick(route="latent")
@EACH_ROUTE
def test_garbage_indices_are_ignored(rng, route):
    """Some of these would come into range if they were multiplied by the block, or cut to fewer bits."""
    call = Call.on(route, rng)
    garbage = [-(2**31), 1 - 2**31, 2**31 - 1, 2**30, 2**28, 2**28 + 1, 2**16, -2, -(2**28), -(-45 // call.block)]
    call.indices = np.where(rng.random(call.indices.shape) < 0.5, rng.choice(garbage, call.indices.shape), call.indices)
    call.indices = call.indices.astype(np.int32)
    call.check()
    call.indices = rng.choice(garbage, call.indices.shape).astype(np.int32)
    results = call.run()
    assert (results.pop("lse") == -np.inf).all()
    assert not any(wide(x).any() for x in results.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "garbage"),
    [
        ("int8", [-128, 127]),
        ("uint8", [255, 128]),
        ("uint32", [2**32 - 1, 2**31, 2**31 + 1]),
        ("int64", [2**32, 2**32 + 1, 1 - 2**32, -(2**63), 2**63 - 1]),
        ("uint64", [2**32 + 1, 2**63 + 1, 2**64 - 1]),
    ],
)
def test_indices_of_any_integer_type(rng, dtype, garbage):
    call = Call.on("blocks", rng)
    call.indices = abs(call.indices).astype(dtype)
    call.indices[..., 1] = rng.choice(np.array(garbage, dtype), call.indices.shape[:-1])
    assert_matches({"out": jbs.selected_attention(call.q, call.k, call.v, call.indices, block=16)}, call.expected())
    with jax.enable_x64(dtype.endswith("64")):
        call.check()


def padded(rng, route):
    """A call with padding at the end, a mask that hides it, and a run of keys that no token selects."""
    call = Call.on(route, rng)
    call.indices[(call.indices >= 16 // call.block) & (call.indices < 32 // call.block)] = 0
    call.indices[3] = -1
    return call, masks.lengths(17, 39)


@pytest.mark.quick(route="blocks")
@EACH_ROUTE
def test_unseen_keys_and_padded_queries_reach_nothing(rng, route):
    call, mask = padded(rng, route)
    i, j = call.positions
    clean = call.check((i < 17) & (j < 39), mask=mask)
    for poison in POISONS:
        for x in (call.k, call.k if call.v is None else call.v):
            x[16:32] = x[39:] = poison
        for x in (call.q, call.dout, call.dlse):
            x[17:] = x[3] = poison
        assert_matches(call.run(mask=mask), {name: wide(x) for name, x in clean.items()})


@pytest.mark.slow
def test_padded_queries_do_not_reach_the_gradient_of_the_scale(rng):
    call, mask = padded(rng, "blocks")
    i, j = call.positions
    expected = call.expected((i < 17) & (j < 39), 0.25)
    call.q[17:] = np.nan
    assert_matches(call.run(mask=mask, scale=np.float32(0.25)), expected)


@pytest.mark.slow
@pytest.mark.interpret(route="blocks", name="v")
@pytest.mark.parametrize(
    ("route", "name"),
    [*((route, name) for route in ("blocks", "tokens, then blocks", "keys") for name in "kv"), ("wide latent", "k")],
)
def test_a_bad_key_reaches_only_the_tokens_that_see_it(rng, route, name):
    """The earlier tokens select its block too, and only the causal mask hides it from them."""
    call = Call.on(route, rng)
    call.indices[::2, :, 0] = 10 // call.block
    i, j = call.positions
    expected, sees = call.expected(j <= i), (call.listed & (j <= i)[:, None])[:, 0, 10]
    getattr(call, name)[10, 0] = np.nan
    actual = call.run(is_causal=True)
    assert np.isnan(wide(actual["out"][sees, 0])).all()
    assert_matches(*({name: x[name][~sees] for name in ("out", "lse", "q")} for x in (actual, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q", "dout"])
@EACH_ROUTE
def test_a_bad_query_reaches_only_the_keys_that_it_sees(rng, route, name):
    """The later keys of its block are hidden from it."""
    call = Call.on(route, rng)
    call.indices[5, :, 0] = 0
    i, j = call.positions
    expected, is_seen = call.expected(j <= i), call.listed[5].any(0) & (j <= 5)
    getattr(call, name)[5] = np.nan
    actual = call.run(is_causal=True)
    assert np.isnan(wide(actual["k"][0])).all()
    kept = {name: ~is_seen if name in "kv" else i[:, 0] != 5 for name in actual}
    assert_matches(*({name: x[name][rows] for name, rows in kept.items()} for x in (actual, expected)))


@pytest.mark.quick(route="blocks")
@EACH_ROUTE
def test_the_same_indices_in_any_order_give_the_same_bits(rng, route):
    call = Call.on(route, rng)
    first = call.run()
    assert_same_bits(call.run(), first)
    assert_same_bits(dataclasses.replace(call, indices=rng.permuted(call.indices, axis=-1)).run(), first)
