"""MX4. `data/mx4_vectors.npz` has inputs, and what FBGEMM's reference quantiser (commit 71d6f8b2) made of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbs
from jbs import mx4
from tests.quantize.reference import MAGNITUDES, reference
from tests.support.paths import DATA

VECTORS = dict(np.load(DATA / "mx4_vectors.npz"))
ROUNDINGS = ["nearest", "floor", "even", "ceil"]


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual)[expected == 0], np.signbit(expected)[expected == 0])


def check(x, size=32, rounding="even"):
    q = mx4.quantize(x, group_size=size, rounding=rounding)
    packed, restored = zip(*(reference(row, size, rounding) for row in x), strict=True)
    np.testing.assert_array_equal(q.packed, packed)
    assert_same_bits(np.asarray(mx4.dequantize(q)), np.array(restored, np.float32))


@pytest.mark.parametrize("case", sorted({key.split("/")[0] for key in VECTORS}))
def test_the_bytes_are_fbgemms(case):
    x = VECTORS[f"{case}/x"]
    for rounding in ROUNDINGS:
        q = mx4.quantize(x, rounding=rounding)
        np.testing.assert_array_equal(q.packed, VECTORS[f"{case}/{rounding}/packed"])
        assert_same_bits(np.asarray(mx4.dequantize(q)), VECTORS[f"{case}/{rounding}/restored"][..., : x.shape[-1]])


@given(
    size=st.sampled_from([2, 6, 8, 16, 32, 64, 128]),
    length=st.integers(1, 140),
    dtype=st.sampled_from(["float32", "bfloat16", "float16"]),
    rounding=st.sampled_from(ROUNDINGS),
    seed=st.integers(0, 2**16),
)
def test_any_size_and_dtype(size, length, dtype, rounding, seed):
    rng = np.random.default_rng(seed)
    check((rng.normal(size=(3, length)) * np.array([[1e-6], [1], [1e3]])).astype(jnp.dtype(dtype)), size, rounding)


@pytest.mark.quick(dtype="bfloat16", size=64)
@pytest.mark.parametrize("size", [8, 16, 32, 64])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_whole_tiles_of_every_kernel(rng, size, dtype):
    check(jnp.asarray(rng.normal(size=(16, 512)), dtype), size)


@pytest.mark.interpret(rounding="even")
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_the_edges_of_float32(rng, rounding):
    edges = np.array([1, 2**0.5, 1.75, 2**-126, 2**-125, 2**-130, 2**-149, 2**127, 3.4e38], np.float32)
    peaks = np.concatenate([np.nextafter(edges, np.float32(0)), edges, np.nextafter(edges, np.float32(np.inf))])
    x = (peaks[:, None] * rng.integers(-32, 33, size=(len(peaks), 32)).astype(np.float64) / 32).astype(np.float32)
    x[:, 5] = peaks
    check(x, rounding=rounding)


def test_values_on_each_side_of_a_tie():
    ties = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], np.float32)
    row = np.concatenate([np.nextafter(ties, np.float32(0)), ties])
    check(np.concatenate([row, -row, [6]], dtype=np.float32)[None])


def test_a_group_that_is_not_finite_restores_as_nan_alone():
    x = np.ones((3, 70), np.float32)
    x[[0, 1, 2], [3, 40, 69]] = np.nan, np.inf, -np.inf
    check(x)


@pytest.mark.interpret(dtype="float16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_code_with_every_exponent(dtype):
    packed = np.concatenate([np.tile(np.arange(0x10, 0x100, 0x22), (256, 1)), np.arange(256)[:, None]], axis=1)
    expected = np.array([*MAGNITUDES, *(-x for x in MAGNITUDES)])[None] * 2.0 ** np.arange(-127, 129)[:, None] + 0.0
    expected[255] = np.nan
    if dtype == "float16":
        expected = np.where(np.abs(expected) == 65536, np.sign(expected) * 65504, expected)
    with np.errstate(over="ignore"):
        expected = expected.astype(np.float32).astype(jnp.dtype(dtype)).astype(np.float32)
    result = mx4.dequantize(mx4.MX4(packed.astype(np.uint8), 16, 16), dtype)
    assert result.dtype == dtype
    np.testing.assert_array_equal(np.asarray(result).astype(np.float32), expected)


@pytest.mark.interpret
def test_stochastic_rounding_raises_the_exponent_as_often_as_22_bits_do():
    x = jnp.repeat(jnp.array([[1.25], [1.625], [1.875]]), 8 * 1000, axis=1)
    first, again, other = (
        mx4.quantize(x, group_size=8, rounding="stochastic", key=jax.random.key(n)) for n in (0, 0, 1)
    )
    groups = np.asarray(first.packed).reshape(3, -1, 5)
    np.testing.assert_allclose((groups[..., 4] - 125.0).mean(1), [0, 0.25, 0.75], atol=0.04)
    floor, ceil = (
        np.asarray(mx4.quantize(x, group_size=8, rounding=r).packed).reshape(groups.shape) for r in ("floor", "ceil")
    )
    assert ((groups == floor).all(2) | (groups == ceil).all(2)).all()
    assert (first.packed == again.packed).all() and (first.packed != other.packed).any()


def test_transformations(rng):
    x = rng.normal(size=(2, 3, 40)).astype(np.float32)
    mapped = jax.jit(jax.vmap(mx4.quantize, in_axes=1, out_axes=1))(x)
    np.testing.assert_array_equal(mapped.packed, mx4.quantize(x).packed)
    np.testing.assert_array_equal(jax.vmap(mx4.dequantize)(mapped), mx4.dequantize(mapped))
    keys = jax.random.split(jax.random.key(0), 2)
    noisy = jax.vmap(lambda key: mx4.quantize(x, rounding="stochastic", key=key))(keys)
    np.testing.assert_array_equal(noisy.packed[1], mx4.quantize(x, rounding="stochastic", key=keys[1]).packed)
    gradient = jax.grad(lambda x: (x * mx4.dequantize(mx4.quantize(x))).sum())(x)
    np.testing.assert_array_equal(gradient, mx4.dequantize(mapped))


@pytest.mark.once
@pytest.mark.parametrize(("shape", "packed"), [((0, 40), (0, 34)), ((3, 0), (3, 0))])
def test_empty(shape, packed):
    q = mx4.quantize(jnp.zeros(shape))
    assert (q.packed.shape, q.shape, mx4.dequantize(q).shape) == (packed, shape, shape)


@pytest.mark.parametrize("rounding", ["even", "nearest", "ceil"])
def test_the_largest_float16_values_come_back_finite(rounding):
    x = jnp.array([[60_000], [-65_504]], jnp.float16)
    assert mx4.dequantize(mx4.quantize(x, rounding=rounding), jnp.float16).tolist() == [[65_504], [-65_504]]
    assert jnp.isinf(mx4.dequantize(mx4.quantize(jnp.array([1e6], "f"), rounding=rounding), jnp.float16)).all()


def test_mx4_with_one_value_past_a_group():
    x = jnp.array([8.0, -6, 4, 3, 2, 1] + [0] * 26 + [1])
    q = jbs.mx4.quantize(x)
    assert q.packed[16] == 128
    np.testing.assert_array_equal(jbs.mx4.dequantize(q), x)
