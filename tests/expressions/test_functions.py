"""Compiled functions against JAX's own evaluation of them, on each backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jbs
from jbs import masks
from tests.attention.checks import check_rounded, tokens
from tests.attention.reference import dense_attention
from tests.expressions.random_functions import ARRAYS, BINARY, INTEGER, UNARY, RandomFunctions
from tests.support.reference import Input

pytestmark = pytest.mark.usefixtures("default_promotion")

SHAPE = (19, 27)


def check_function(rng, fn, looseness=10, **options):
    """`fn` takes a dict. Every array is also added in once, so that none has a gradient that only rounding makes."""

    def attend(attention):
        def of_arrays(q, k, v, *arrays):
            def score_mod(score, b, h, i, j):
                given = dict(zip(ARRAYS, arrays, strict=True), score=score, b=b, h=h, i=i, j=j)
                return fn(given) + score * arrays[0] / 4 + (arrays[1][j % 13] + arrays[2][j % 3, j % 11]) / 4

            return attention(q, k, v, score_mod=score_mod, **options)

        return of_arrays

    inputs = *tokens(rng, SHAPE, batch=(2,)), *(Input.random(rng, shape) for shape in ARRAYS.values())
    reference = attend(lambda *x, **o: dense_attention(*x, **o)[0])
    check_rounded(attend(jbs.attention), reference, *inputs, looseness=looseness)


def placement(rng, seed):
    positions = {"q_positions": rng.integers(0, 40, (2, SHAPE[0])), "kv_positions": rng.permutation(SHAPE[1])}
    return [{}, {"q_offset": np.array([-7, 20])}, positions][seed % 3]


@pytest.mark.quick(seed=0)
@pytest.mark.interpret(seed=1)
@pytest.mark.parametrize("seed", range(40))
def test_random_score_functions(seed):
    rng = np.random.default_rng(seed)
    looseness = 50 if seed == 14 else 10  # Its table's gradient cancels, so dense float32 is itself 4e-4 off.
    check_function(rng, RandomFunctions(seed).real(3), looseness, **placement(rng, seed))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_each_floating_function(rng, name):
    fn = BINARY.get(name) or (lambda x, y: UNARY[name](x + y))
    check_function(rng, lambda given: fn(given["score"], given["vector"][given["i"] % 13]))


def seen_keys(mask, shape, **options):
    """`[2, 2, T, S]`: the mask as attention's kernels evaluate it, read off one-hot values."""
    q, k = (jnp.zeros((2, size, 2, 1), "f") for size in shape)
    v = jnp.broadcast_to(jnp.eye(shape[1], dtype="f")[:, None], (2, shape[1], 2, shape[1]))
    return np.asarray(jbs.attention(q, k, v, mask, **options)).swapaxes(1, 2) > 0


def check_mask(fn, offset=0):
    places = np.broadcast_arrays(*np.ogrid[:2, :2, offset : offset + SHAPE[0], : SHAPE[1]])
    expected = jax.jit(jax.vmap(fn))(*(x.astype(np.int32).ravel() for x in places)).reshape(places[0].shape)
    np.testing.assert_array_equal(seen_keys(masks.from_mod(fn), SHAPE, q_offset=offset), expected)


@pytest.mark.interpret
@settings(max_examples=4)
@given(st.integers(0, 2**31), st.sampled_from([0, -9]))
def test_random_mask_functions(seed, offset):
    fn = RandomFunctions(seed).boolean(2)
    check_mask(lambda *places: fn(dict(zip("bhij", places, strict=True))), offset)


@pytest.mark.quick(name="floordiv")
@pytest.mark.parametrize("name", INTEGER)
def test_each_integer_function(name):
    """Both arguments depend on the row and the column, so that the kernel does the work. They pass through 0 and -1."""
    check_mask(lambda b, h, i, j: INTEGER[name](3 * i - 2 * j + h, j - i - b) % 7 < 3)


@pytest.mark.slow
def test_floats_that_no_integer_holds():
    values = jnp.array([np.nan, np.inf, -np.inf, 3e9, -3e9, 2.0**31, -2.5, 2.5, 300.0])
    for dtype in ("int32", "uint32", "int8"):
        check_mask(lambda b, h, i, j, dtype=dtype: values[(i + j) % 9].astype(dtype) // (j + 1).astype(dtype) % 3 == 0)


@pytest.mark.slow
def test_64_bit_data():
    with jax.enable_x64():
        times, stamps = jnp.arange(27) * 0.25 + 1e12, jnp.arange(27) + 2**40
        check_mask(lambda b, h, i, j: (times[i] - times[j] < 1.1) & (stamps[i] * j % 5 < 3))
