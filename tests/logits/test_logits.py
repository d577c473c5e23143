"""Entropy and selective log-softmax: values, gradients, and the inputs that upset a softmax."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import strategies as st

import jbs
from jbs.core import device
from tests.logits.reference import fused, reference
from tests.support.reference import Input, assert_close, check

LARGE, INF = pytest.mark.large, np.inf
ALL_NAN = pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter
DTYPES = ["float32", "bfloat16", "float16"]


def check_logits(logits, index, temperature=0.7, **options):
    inputs = Input(logits), Input(np.asarray(temperature, np.float32))
    fns = (functools.partial(fn, index=index) for fn in (fused, reference))
    check(*fns, *inputs, dtype=jnp.float32, floor=0.1, **options)


def random_logits(rng, shape, dtype="float32"):
    return (3 * rng.normal(size=shape)).astype(jnp.dtype(dtype))


@jax.jit
def with_gradients(logits, index, temperature=1.0, cotangent=1.0):
    """The results, and the gradients of their sum."""
    results, pullback = jax.vjp(lambda x, t: fused(x, t, index), logits, temperature)
    return results, *pullback(jnp.broadcast_to(cotangent, results.shape).astype(jnp.float32))


@pytest.mark.quick(rows=(2, 70))
@pytest.mark.interpret(rows=(8,))
@pytest.mark.parametrize(
    ("rows", "vocabulary", "dtype"),
    [
        ((3,), 1, "float32"),
        ((), 2, "bfloat16"),
        ((2, 70), 7, "float16"),
        ((5,), 64, "bfloat16"),
        ((9,), 127, "bfloat16"),
        ((9,), 129, "float16"),
        ((2, 1, 3), 67, "float32"),
        ((3,), 1000, "bfloat16"),
        ((8,), 4103, "bfloat16"),
        ((4,), 4097, "float32"),
        ((3,), 8200, "float16"),
        *(pytest.param((9,), 50_257, dtype, marks=LARGE) for dtype in DTYPES),
        pytest.param((20,), 128_256, "bfloat16", marks=LARGE),
        pytest.param((2,), 1_048_583, "float32", marks=LARGE),
    ],
    ids=str,
)
def test_against_the_reference(rng, rows, vocabulary, dtype):
    index = rng.integers(vocabulary, size=(*rows, 3))
    index[..., 0] = rng.choice([0, vocabulary - 1], rows)
    check_logits(random_logits(rng, (*rows, vocabulary), dtype), index)


@pytest.mark.quick(vocabulary=9000)
@pytest.mark.parametrize(("vocabulary", "dtype"), [(20_001, "bfloat16"), (9000, "float32")])
def test_rows_that_take_one_program_several_steps(rng, vocabulary, dtype):
    logits = np.sort(random_logits(rng, (3, vocabulary), dtype))  # Each step finds a new maximum.
    logits[::2] = logits[::2, ::-1]
    with device.assume(device.Device(90, multiprocessors=0)):  # none to spare
        check_logits(logits, rng.integers(vocabulary, size=(3, 1)))


@pytest.mark.quick(dtype="bfloat16")
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_function_alone(rng, dtype):
    logits, index = Input(random_logits(rng, (2, 3, 301), dtype)), rng.integers(301, size=(2, 3))
    check(lambda x: jbs.selective_log_softmax(x, index), lambda x: reference(x, 1.0, index[..., None])[..., 0], logits)
    check(jbs.entropy_from_logits, lambda x: reference(x, 1.0, index[..., None])[..., 1], logits)
    assert [x.dtype for x in jbs.log_probs_and_entropy(logits.values, index)] == [jnp.dtype(dtype)] * 2


@pytest.mark.quick(which=0)
@pytest.mark.parametrize("which", [0, 1], ids=["log-probabilities", "entropy"])
def test_the_gradient_of_the_temperature_alone(rng, which):
    logits, index = random_logits(rng, (2, 3, 4500)), rng.integers(4500, size=(2, 3))
    fn = [functools.partial(jbs.selective_log_softmax, index=index), jbs.entropy_from_logits][which]
    check(
        lambda t: fn(logits, temperature=t),
        lambda t: reference(logits.astype(float), t, index[..., None])[..., which],
        Input(np.array([[0.5], [1.5]], np.float32)),
        neighbours=1,  # Each gradient is a sum of three terms, which may cancel.
    )


@pytest.mark.slow
@hypothesis.given(
    rows=st.lists(st.integers(1, 3), max_size=3).map(tuple),
    vocabulary=st.integers(1, 20) | st.integers(60, 600),
    count=st.integers(1, 9),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 2**32),
)
def test_any_shape(rows, vocabulary, count, dtype, seed):
    rng = np.random.default_rng(seed)
    logit_rows, index_rows = (tuple(np.where(rng.random(len(rows)) < 0.25, 1, rows).astype(int)) for _ in range(2))
    logits = random_logits(rng, (*logit_rows, vocabulary), dtype)
    index = rng.integers(-2, vocabulary + 2, size=(*index_rows, count))
    logits[..., ~np.isin(np.arange(vocabulary), [0, *index.ravel()]) & (rng.random(vocabulary) < 0.3)] = -INF
    check_logits(logits, index, rng.uniform(0.5, 2, logit_rows[rng.integers(len(rows) + 1) :]))


def hard_rows(rng, vocabulary):
    noise = rng.normal(size=vocabulary)
    lone = [np.where(np.arange(vocabulary) == 0, height, 0) for height in (8, 14, 17.5, 20)]
    ramps = [np.linspace(0, height, vocabulary) for height in (1e-3, 1, -1, 20)]
    return np.stack([noise, 4 * noise, noise + 1e4, noise - 3e5, 0 * noise + 0.1, *lone, *ramps]).astype(np.float32)


@pytest.mark.quick(vocabulary=128256, multiprocessors=132, temperature=1)
@pytest.mark.parametrize("temperature", [1, 0.6])
@pytest.mark.parametrize("multiprocessors", [pytest.param(0, marks=LARGE), 132], ids=["whole rows", "split rows"])
@pytest.mark.parametrize("vocabulary", [4099, pytest.param(128_256, marks=LARGE), pytest.param(1_200_007, marks=LARGE)])
def test_float32_is_within_1e_5_of_float64(rng, vocabulary, multiprocessors, temperature):
    logits = hard_rows(rng, vocabulary)
    index = np.stack([logits.argmax(-1), rng.integers(vocabulary, size=len(logits))], axis=-1)
    with device.assume(device.Device(90, multiprocessors)):
        results, gradient, _ = with_gradients(logits, index, np.float32(temperature))

    log_probs = scipy.special.log_softmax(logits.astype(float) / np.float32(temperature), -1)
    p = np.exp(log_probs)
    entropy = scipy.special.entr(p).sum(-1, keepdims=True)
    expected = -p * (2 + log_probs + entropy)
    np.add.at(expected, (np.arange(len(logits))[:, None], index), 1)
    np.testing.assert_allclose(results, np.hstack([np.take_along_axis(log_probs, index, -1), entropy]), 0, 1e-5)
    np.testing.assert_allclose(gradient, expected / temperature, 1e-5, 1e-5)


@pytest.mark.parametrize("vocabulary", [1, 2, 1001, pytest.param(50_257, marks=LARGE)])
def test_uniform_logits_give_log_v(vocabulary):
    logits = np.float32([0, -7.3, 1e30, np.finfo(np.float32).min])[:, None].repeat(vocabulary, 1)
    log_probs, entropy = jbs.log_probs_and_entropy(logits, np.zeros(4, int), temperature=0.3)
    np.testing.assert_allclose([-log_probs, entropy], np.log(vocabulary), rtol=2e-7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_signs_hold_when_one_class_is_nearly_certain(rng, dtype):
    logits = (rng.normal(size=(40, 301)) + 100 * rng.normal(size=(40, 1))).astype(jnp.dtype(dtype))
    index = rng.integers(301, size=40)
    logits[np.arange(40), index] += np.linspace(10, 50, 40).astype(logits.dtype)
    log_probs, entropy = jbs.log_probs_and_entropy(logits, index, temperature=0.9, dtype=jnp.float32)
    assert (log_probs <= 0).all() and (entropy >= 0).all()
    assert log_probs[-1] == 0


@pytest.mark.interpret
def test_a_likely_class_keeps_its_small_gradient_in_bfloat16():
    logits = jnp.zeros(200, jnp.bfloat16).at[5].set(12)
    gradient = jax.grad(lambda x: jbs.selective_log_softmax(x, 5, dtype=jnp.float32))(logits)
    np.testing.assert_allclose(float(gradient[5]), 199 / (np.exp(12) + 199), rtol=2**-8)


@pytest.mark.quick(count=37)
@pytest.mark.parametrize("count", [2, 37, 700])
def test_repeated_indices_add_up(rng, count):
    check_logits(random_logits(rng, (2, 150), "bfloat16"), rng.integers(-1, 5, size=(2, count)) % 151)


def test_many_repeats_are_summed_in_float32_and_in_one_order(rng):
    logits, index = jnp.zeros((2, 2), jnp.bfloat16), np.zeros((2, 4096), np.int32)
    np.testing.assert_array_equal(with_gradients(logits, index)[1], [[2048, -2048]] * 2)
    args = random_logits(rng, (2, 9)), rng.integers(9, size=(2, 4096)), 1.0, rng.normal(size=(2, 4097))
    assert len({np.asarray(with_gradients(*args)[1]).tobytes() for _ in range(4)}) == 1


@pytest.mark.parametrize("masked", [-INF, np.finfo(np.float32).min], ids=["-inf", "lowest"])
def test_masked_classes_change_nothing(rng, masked):
    kept, logits = random_logits(rng, (3, 5)), np.full((3, 9001), masked, np.float32)
    logits[:, 8000:8005] = kept  # Whole programs see nothing else.
    index = rng.integers(5, size=(3, 2))
    (results, gradient, of_temperature), expected = (
        with_gradients(logits, index + 8000, 0.5),
        with_gradients(kept, index, 0.5),
    )
    assert_close(results, np.asarray(expected[0]))
    assert_close(gradient, np.pad(expected[1], ((0, 0), (8000, 996))))
    assert_close(of_temperature, np.asarray(expected[2]))
    assert np.count_nonzero(gradient) == 15


@pytest.mark.parametrize("vocabulary", [3, 5001])
def test_an_impossible_class_and_a_row_of_nothing_else(vocabulary):
    logits = np.full((2, vocabulary), -INF, np.float32)
    logits[0, :2] = 0
    results, gradient, of_temperature = with_gradients(logits, np.array([[2], [2]]))
    np.testing.assert_allclose(results, [[-INF, np.log(2)], [-INF, 0]], rtol=1e-6)
    np.testing.assert_allclose(gradient, np.pad([[-0.5, -0.5, 1], [0, 0, 0]], ((0, 0), (0, vocabulary - 3))), atol=1e-7)
    assert of_temperature == 0


@pytest.mark.parametrize("outside", [-1, -100, 131, 2**31 - 1, -(2**31)])
def test_an_index_outside_the_vocabulary(rng, outside):
    logits, index = random_logits(rng, (3, 131)), np.array([[4, 5], [outside, outside], [outside, 130]], np.int32)
    cotangent = np.hstack([np.where(index == outside, np.nan, 1), np.zeros((3, 1))])
    results, gradient, of_temperature = with_gradients(logits, index, 1.0, cotangent)
    np.testing.assert_array_equal(results[:, :2] < 0, index != outside)
    np.testing.assert_array_equal(results[:, :2][index == outside], 0 if outside < 0 else np.nan)
    assert not gradient[1].any() and np.isfinite(of_temperature)
    p = scipy.special.softmax(logits.astype(float), -1)
    assert_close(gradient[::2], np.stack([np.isin(np.arange(131), [4, 5]) - 2 * p[0], np.eye(131)[130] - p[2]]))


@pytest.mark.quick(x64=False, dtype="int64")
@pytest.mark.once
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("x64", [False, True], ids=["x32", "x64"])
def test_indices_of_any_integer_dtype_do_not_wrap_around(dtype, x64):
    limits = np.iinfo(dtype)
    numbers = [100, limits.max, limits.min, *([2**32 + 1] if limits.bits == 64 else [])]
    with jax.enable_x64(x64):
        index = jnp.array(numbers, dtype) if x64 else np.array(numbers, dtype)
        log_probs = jbs.selective_log_softmax(np.zeros(300, np.float32), index)
    expected = [-np.log(300) * (number >= 0) if number < 300 else np.nan for number in numbers]
    np.testing.assert_allclose(log_probs, expected, rtol=1e-6)


@pytest.mark.quick(vocabulary=4103)
@pytest.mark.parametrize("bad", [np.nan, INF])
@pytest.mark.parametrize("vocabulary", [5, 4103])
@ALL_NAN
def test_nan_stays_in_its_own_row(rng, vocabulary, bad):
    clean, index = random_logits(rng, (7, vocabulary), "bfloat16"), np.ones((7, 1), np.int32)
    logits, temperature = clean.copy(), np.ones(7, np.float32)
    logits[[1, 3, 5], [0, vocabulary // 2, -1]] = bad
    logits[5, :-1] = -INF
    for actual, expected in zip(*(with_gradients(x, index, temperature) for x in (logits, clean)), strict=True):
        assert np.isnan(actual[1::2]).all()
        np.testing.assert_array_equal(actual[::2], expected[::2])


@ALL_NAN
def test_a_row_that_nothing_uses_may_hold_anything(rng):
    logits, index = random_logits(rng, (3, 200)), np.array([[3], [-100], [3]])
    logits[1:] = np.nan
    results, gradient, of_temperature = with_gradients(logits, index, 1.0, np.float32([[1, 1], [1, 0], [0, 0]]))
    np.testing.assert_array_equal(results[1:], [[0, np.nan], [np.nan, np.nan]])
    np.testing.assert_array_equal(gradient[1:], 0)
    assert np.isfinite(gradient).all() and np.isfinite(of_temperature)


def test_a_traced_temperature_that_is_not_positive_gives_nan(rng):
    temperature = jnp.array([0, -1, np.nan, INF, 1e-30, 1e30])
    logits = np.float32([[0, 1, -INF]] * 6)
    results, gradient, _ = with_gradients(logits, np.ones((6, 1), int), temperature)
    assert np.isnan(results[:4]).all() and np.isnan(gradient[:4]).all()
    np.testing.assert_allclose(results[4:], [[0, 0], [-np.log(2), np.log(2)]], rtol=1e-6)
    np.testing.assert_allclose(gradient[4:], 0, atol=1e-30)


@pytest.mark.parametrize(("rows", "vocabulary", "count"), [((0,), 5, 2), ((2, 0), 5, 1), ((2,), 0, 1), ((2,), 1, 0)])
def test_empty_axes(rows, vocabulary, count):
    results, gradient, of_temperature = with_gradients(jnp.ones((*rows, vocabulary)), np.full((*rows, count), -1))
    np.testing.assert_array_equal(results, np.zeros((*rows, count + 1), np.float32), strict=True)
    np.testing.assert_array_equal(gradient, np.zeros((*rows, vocabulary), np.float32), strict=True)
    assert of_temperature == 0


def test_an_empty_index_leaves_the_entropy_of_shared_logits():
    log_probs, entropy = jbs.log_probs_and_entropy(jnp.zeros((1, 3)), np.zeros(0, int), temperature=np.float32(1e30))
    assert log_probs.shape == (0,)
    np.testing.assert_allclose(entropy, np.float32([np.log(3)]), rtol=1e-6, strict=True)


@pytest.mark.parametrize("label", [np.int32(10), np.uint32(2**31), np.int64(2**32 + 1)], ids=str)
def test_a_label_past_the_vocabulary_gives_nan_and_finite_gradients(rng, label):
    logits, labels = rng.normal(size=(2, 10)).astype("f"), np.array([3, label], label.dtype)
    log_probs, entropy = jbs.log_probs_and_entropy(logits, labels)
    assert np.isnan(log_probs).tolist() == [False, True] and np.isfinite(entropy).all()
    gradient = jax.grad(lambda x: jnp.exp(jbs.selective_log_softmax(x, labels)).sum())(logits)
    assert np.isfinite(gradient).all() and gradient[0].any() and not gradient[1].any()
