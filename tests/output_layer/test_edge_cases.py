"""The output layer on bad labels, on NaN that must stay out of the gradients, and on logits that upset a softmax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from tests.output_layer.checks import (
    FORMS,
    check_form,
    check_log_probs,
    check_loss,
    draw,
    functions_of,
    normal,
    on_a_grid,
    positive,
    stacked,
)
from tests.output_layer.reference import dense_cross_entropy, dense_log_probs
from tests.support.float64 import assert_all_close, check_program, in_float64
from tests.support.reference import assert_close

pytestmark = pytest.mark.slow

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.parametrize("form", ["loss", "entropy"])
@pytest.mark.parametrize(("rows", "features"), [((0,), 8), ((3, 0), 8), ((5,), 0)], ids=str)
def test_empty_axes(rng, form, rows, features):
    check_form(form, *draw(rng, rows, features, 20), bias=normal(rng, 20))


@pytest.mark.parametrize("form", ["loss", "entropy"])
def test_no_row_has_a_label(rng, form):
    scales = {"weights" if form == "loss" else "temperature": positive(rng, 12)}
    check_form(form, *draw(rng, (12,), 8, 20, ignored=1), bias=normal(rng, 20), **scales)


def test_weights_that_sum_to_zero_give_no_loss_and_no_gradient(rng):
    hidden, weight, labels = draw(rng, (12,), 8, 20)
    check_loss(hidden, weight, labels, weights=np.float32(labels < 0))


def test_a_row_without_a_label_may_have_any_weight_or_cotangent(rng):
    hidden, weight, labels = draw(rng, (12,), 8, 20, ignored=0.5)
    scales = np.where(labels < 0, np.nan, positive(rng, 12))
    check_loss(hidden, weight, labels, weights=scales)

    def gradients(fn, hidden, weight, cotangent):
        return jax.vjp(lambda *x: fn(*x, labels, return_entropy=True), hidden, weight)[1]((cotangent, cotangent))

    check_program(gradients, jbs.linear_log_probs, dense_log_probs, hidden, weight, scales)


@pytest.mark.parametrize("form", FORMS)
def test_a_label_past_the_vocabulary_gives_nan_and_no_gradient(rng, form):
    hidden, weight, labels = draw(rng, (12,), 8, 20, ignored=0)
    labels[[1, 4, 5, 7]] = 20, 2**31 - 1, 31, -(2**31)
    extras = {"label_smoothing": 0.1, "z_loss": 0.1} if form == "loss" else {"temperature": positive(rng, 12)}
    check_form(form, hidden, weight, labels, bias=normal(rng, 20), **extras)


def test_wide_labels_do_not_wrap_around(rng):
    hidden, weight, _ = draw(rng, (3,), 8, 20, ignored=0)
    wide = np.array([2**32 + 1, -(2**32) + 1, 2**40])
    np.testing.assert_array_equal(jbs.linear_log_probs(hidden, weight, wide), [np.nan, 0, np.nan])
    assert np.isnan(jax.jit(jbs.linear_log_probs)(hidden, weight, np.full(3, 2**32 - 1, np.uint32))).all()
    assert np.isnan(jbs.linear_cross_entropy(hidden, weight, wide))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_of_weight_zero_puts_no_nan_into_gradients(rng, bad, dtype):
    hidden, weight, labels = draw(rng, (12,), 8, 20, dtype, ignored=0)
    weights, bias = positive(rng, 12) * (np.arange(12) % 3 > 0), normal(rng, 20, dtype=dtype)

    def gradients(fn):
        return jax.grad(lambda h, w, b: fn(h, w, labels, bias=b, weights=weights), (0, 1, 2))

    expected = in_float64(gradients(dense_cross_entropy), hidden, weight, bias)
    hidden[::3] = bad
    actual = jax.jit(gradients(jbs.linear_cross_entropy))(hidden, weight, bias)
    assert_all_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nor_does_it_if_the_weights_have_a_gradient(rng, dtype):
    """Of the two rows of weight 0, the finite one still gives its weight a gradient."""
    hidden, weight, labels = draw(rng, (12,), 8, 20, dtype, ignored=0)
    weights = positive(rng, 12) * (np.arange(12) > 1)

    def gradients(fn, labels):
        return jax.grad(lambda h, w, weights: fn(h, w, labels, weights=weights), (0, 1, 2))

    expected = in_float64(
        gradients(dense_cross_entropy, np.where(np.arange(12) == 0, -1, labels)), hidden, weight, weights
    )
    hidden[0] = np.nan
    actual = jax.jit(gradients(jbs.linear_cross_entropy, labels))(hidden, weight, weights)
    assert_all_close((*actual[:2], actual[2][1:]), (*expected[:2], expected[2][1:]))
    assert np.isfinite(actual[2][0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("return_entropy", [False, True])
def test_a_row_without_cotangents_puts_no_nan_into_gradients(rng, return_entropy, dtype):
    hidden, weight, labels = draw(rng, (12,), 8, 20, dtype, ignored=0)
    others = weight, normal(rng, 20, dtype=dtype), positive(rng, 12)

    def gradients(fn):
        def total(hidden, weight, bias, temperature):
            results = fn(hidden, weight, labels, bias=bias, temperature=temperature, return_entropy=return_entropy)
            return sum(jnp.where(np.arange(12) % 3 > 0, x, 0).sum() for x in jax.tree.leaves(results))

        return jax.grad(total, (0, 1, 2, 3))

    expected = in_float64(gradients(dense_log_probs), hidden, *others)
    hidden[::3] = np.nan
    assert_all_close(jax.jit(gradients(jbs.linear_log_probs))(hidden, *others), expected)


def test_a_row_with_a_cotangent_for_only_one_result(rng):
    hidden, weight, labels = draw(rng, (12,), 8, 20, ignored=0)
    cotangents = [normal(rng, 12) * (np.arange(12) // n % 2 == 0) for n in (1, 2)]

    def gradients(fn, hidden, weight, *cotangents):
        return jax.vjp(lambda *x: fn(*x, labels, return_entropy=True), hidden, weight)[1](cotangents)

    check_program(gradients, jbs.linear_log_probs, dense_log_probs, hidden, weight, *cotangents)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_in_a_labelled_row_shows_there_and_in_no_other(rng, dtype):
    hidden, weight, labels = draw(rng, (12,), 8, 20, dtype, ignored=0)

    def of_rows(fn, hidden, weight):
        results, pullback = jax.vjp(lambda x: stacked(fn(x, weight, labels, return_entropy=True)), hidden)
        return results, *pullback(jnp.ones_like(results))

    hidden[5, 2] = np.nan
    check_program(of_rows, jbs.linear_log_probs, dense_log_probs, hidden, weight)
    loss, gradient = jax.value_and_grad(jbs.linear_cross_entropy, 1)(hidden, weight, labels)
    assert np.isnan(loss) and np.isnan(np.float32(gradient[2])).all()


def test_a_bad_traced_temperature_gives_nan_in_its_row(rng):
    hidden, weight, labels = draw(rng, (6,), 8, 20, ignored=0)
    fn = jax.jit(lambda t: stacked(jbs.linear_log_probs(hidden, weight, labels, temperature=t, return_entropy=True)))
    results = fn(np.float32([1, 0, -1, np.nan, np.inf, 1]))
    assert np.isnan(results[:, 1:5]).all()
    np.testing.assert_array_equal(results[:, ::5], fn(np.ones(6, np.float32))[:, ::5])


BANS = {
    "scattered": np.arange(600) % 3 == 1,
    "the first 300": np.arange(600) < 300,
    "all but the first 20": np.arange(600) >= 20,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("banned", BANS)
@pytest.mark.parametrize("form", ["loss", "entropy"])
def test_a_bias_of_minus_infinity_bans_a_class(rng, form, banned, dtype):
    hidden, weight, labels = draw(rng, (20,), 16, 600, dtype)
    labels = np.where(labels < 0, labels, rng.choice(np.flatnonzero(~BANS[banned]), 20)).astype(np.int32)
    extras = {"z_loss": 0.01} if form == "loss" else {"temperature": positive(rng, 20)}
    check_form(form, hidden, weight, labels, bias=np.where(BANS[banned], -np.inf, normal(rng, 600)), **extras)


def test_a_banned_label_has_no_probability(rng):
    hidden, weight, _ = draw(rng, (2,), 8, 20, ignored=0)
    bias = np.where(np.arange(20) == 3, -np.inf, 0).astype(np.float32)
    log_probs, entropy = jbs.linear_log_probs(hidden, weight, np.array([3, 4]), bias=bias, return_entropy=True)
    assert log_probs[0] == -np.inf and np.isfinite(log_probs[1]) and np.isfinite(entropy).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [-200, 200])
@pytest.mark.parametrize("form", ["loss", "entropy"])
def test_a_bias_that_shifts_every_logit(rng, form, offset, dtype):
    check_form(form, *on_a_grid(rng, 20, 600, dtype), bias=np.full(600, offset, np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["loss", "entropy"])
def test_rows_that_are_shifted_each_in_its_own_way(rng, form, dtype):
    hidden, weight, labels = on_a_grid(rng, 20, 600, dtype)
    hidden[:, 0], weight[0] = rng.choice([-200, 0, 200], 20), 1
    check_form(form, hidden, weight, labels)


@pytest.mark.interpret(form="entropy", height=120, dtype="bfloat16")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("height", [15, 60, 120, 1000])
@pytest.mark.parametrize("form", ["loss", "entropy"])
def test_late_classes_far_above_the_first_ones(rng, form, height, dtype):
    """Two classes share the peak, so that neither the entropy nor a gradient is 0. Every third row has no peak."""
    hidden, weight, labels = on_a_grid(rng, 20, 600, dtype)
    hidden[:, 0], weight[0, [300, 599]] = height * (np.arange(20) % 3 > 0), 1
    weight[0] -= weight.dtype.type(0.5)
    labels[:4] = 300, 300, 599, 599
    check_form(form, hidden, weight, labels)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["loss", "log-probabilities"])
def test_one_class_takes_all_the_probability(rng, form, dtype):
    hidden, weight, labels = on_a_grid(rng, 20, 600, dtype)
    labels[:4] = 500
    check_form(form, hidden, weight, labels, bias=np.float32(110) * (np.arange(600) == 500))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("form", FORMS)
def test_small_probabilities_keep_their_gradients(rng, form, dtype):
    """Most classes have a probability near 1e-6. Over 256 rows, their logits' gradients are below float16's range."""
    hidden, weight, labels = on_a_grid(rng, 256, 300, dtype)
    hidden[:, 0], labels, bias = 1000, labels % 8, np.float32(-11) * (np.arange(300) >= 8)

    def of_rare_classes(fn, hidden, weight):
        def mean(weight):
            return jax.tree.leaves(fn(hidden, weight, labels, bias=bias))[-1].mean()

        return jax.grad(mean)(weight)[0, 8:]

    check_program(of_rare_classes, *functions_of(form), hidden, weight)


@pytest.mark.parametrize("form", ["loss", "log-probabilities"])
def test_float16_under_a_large_loss_scale(rng, form):
    """The logits' gradients are past float16's range, but those of the arguments are not."""
    hidden, weight, labels = draw(rng, (4,), 16, 70, "float16", ignored=0)

    def gradients(fn, hidden, weight):
        return jax.grad(lambda *x: 2.0**19 * fn(*x, labels).mean(), (0, 1))(hidden, weight)

    check_program(gradients, *functions_of(form), hidden / 32, weight / 32)


def test_logits_past_the_range_of_float16(rng):
    hidden, weight, labels = on_a_grid(rng, 8, 70, "float16")
    hidden[:, 0], weight[0] = 512, 256
    expected = in_float64(dense_log_probs, hidden, weight, labels)
    assert_close(jbs.linear_log_probs(hidden, weight, labels), expected)


@pytest.mark.parametrize("form", ["loss", "entropy"])
def test_logits_deep_in_the_cap(rng, form):
    hidden, weight, labels = draw(rng, (20,), 16, 70)
    check_form(form, hidden, weight, labels, softcap=2.0, bias=np.float32([-1e4, 0, 1e4, 0, 0] * 14))


def test_a_cap_far_above_the_logits(rng):
    check_log_probs(*draw(rng, (20,), 16, 70), softcap=1e4, return_entropy=True)
