"""The sizes of real models, on a GPU. Sampled rows are compared with the reference, and whole arrays with xla's."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jbs
from tests.selected import reference
from tests.selected.checks import Call, assert_matches, assert_same_bits, whole

pytestmark = [pytest.mark.gpu, pytest.mark.large]

LATENT = {"size": 576, "value_size": 512, "latent": True}
MODELS = {
    "NSA": {"shape": (8200, 8200), "heads": (32, 2), "size": 128, "block": 64, "n": 16},
    "MoBA": {"shape": (8200, 8200), "heads": (4, 4), "size": 128, "block": 128, "n": 8, "dtype": "float16"},
    "DeepSeek": {"shape": (1030, 8200), "heads": (128, 1), "n": 2048, **LATENT},
    "single keys": {"shape": (4100, 4100), "heads": (32, 2), "size": 128, "n": 512},
    "decoding a latent": {"shape": (2, 70_000), "heads": (128, 1), "n": 2048, **LATENT},
}


@pytest.mark.parametrize("name", MODELS)
def test_selected_attention(rng, name):
    """Every token selects the first block and its own."""
    call = Call.random(rng, **{"dtype": "bfloat16"} | MODELS[name])
    (i, j), offset = call.positions, len(call.k) - len(call.q)
    call.indices[..., 0], call.indices[..., 1] = 0, (i + offset) // call.block
    actual = call.run(is_causal=True, q_offset=offset)
    assert_same_bits(call.run(is_causal=True, q_offset=offset), actual)

    rows = np.unique([0, len(i) - 1, *rng.integers(len(i), size=6)])
    sample = dataclasses.replace(call, **{name: vars(call)[name][rows] for name in ("q", "indices", "dout", "dlse")})
    assert_matches({name: actual[name][rows] for name in ("out", "lse", "q")}, sample.expected(j <= i[rows] + offset))
    with jbs.use_backend("xla"):
        expected = call.run(is_causal=True, q_offset=offset)
    assert_matches(actual, {name: reference.wide(x) for name, x in expected.items()}, looseness=2)


def test_the_gradients_of_many_rows_repeat_exactly(rng):
    """At these sizes, XLA's own transpose of the statistics has a race that spoils a few rows in each call."""
    length, heads, n = 16_384, 128, 2048
    shapes = (1, length, heads, 576), (1, length, 1, 576), (1, length, heads, 512)
    q, k, dout = (jax.random.normal(jax.random.key(seed), shape, "bfloat16") for seed, shape in enumerate(shapes))
    indices = rng.integers(length, size=(1, length, 1, n), dtype=np.int32)

    @jax.jit
    def gradients(q, k, indices, dout):
        attend = functools.partial(jbs.selected_attention, v=None, indices=indices, value_size=512, is_causal=True)
        return jax.vjp(attend, q, k)[1](dout)

    expected = gradients(q, k, indices, dout)
    for _ in range(3):
        assert all((x == y).all() for x, y in zip(gradients(q, k, indices, dout), expected, strict=True))


@pytest.mark.parametrize(
    ("length", "n", "pooling"), [(20_000, 2048, {}), (33_000, 16, {"block": 64, "stride": 16, "span": 32})], ids=str
)
def test_top_keys(rng, length, n, pooling):
    summaries = (length - pooling.get("span", 1)) // pooling.get("stride", 1) + 1
    q, k = whole(rng, length, 8, 64, dtype="bfloat16"), whole(rng, summaries, 1, 64, dtype="bfloat16")
    weights, rows = whole(rng, length, 8), np.array([0, length - 1, *rng.integers(length, size=30)])
    select = jax.jit(functools.partial(jbs.top_keys, n=n, is_causal=True, relu=True, first=1, local=2, **pooling))
    actual = np.asarray(select(q, k, weights=weights))
    visible = np.arange(length) <= rows[:, None]
    scores, is_eligible = reference.block_scores(q[rows], k, visible, weights=weights[rows], relu=True, **pooling)
    is_kept = reference.always_kept(rows, scores.shape[-1], pooling.get("block", 1), 1, 2)
    np.testing.assert_array_equal(actual[rows], reference.best(scores, is_eligible, is_kept, n))
    with jbs.use_backend("xla"):
        np.testing.assert_array_equal(actual, select(q, k, weights=weights))
