"""`linear_log_probs` and `linear_cross_entropy` in values and gradients, over shapes, dtypes and options."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jbs
from tests.output_layer.checks import FORMS, check_form, check_log_probs, check_loss, draw, normal, positive
from tests.support.reference import assert_close

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.slow
@pytest.mark.parametrize("transpose_weight", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_against_the_reference(rng, form, dtype, transpose_weight):
    check_form(form, *draw(rng, (2, 19), 40, 301, dtype, transpose_weight), transpose_weight=transpose_weight)


@pytest.mark.quick(architecture=90, dtype="bfloat16")
@pytest.mark.interpret(architecture=90, dtype="bfloat16")
@pytest.mark.parametrize("dtype", DTYPES)
def test_log_probs_with_every_option(rng, architecture, dtype):
    options = {"bias": normal(rng, 300), "temperature": positive(rng, 21), "softcap": 4.0, "return_entropy": True}
    check_log_probs(*draw(rng, (21,), 24, 300, dtype, True), transpose_weight=True, **options)


@pytest.mark.quick(architecture=90, dtype="bfloat16", softcap=None)
@pytest.mark.interpret(architecture=90, dtype="bfloat16", softcap=None)
@pytest.mark.parametrize(("softcap", "smoothing"), [(None, 0.2), (4.0, 0.0), (4.0, 0.2)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_loss_with_every_option(rng, architecture, dtype, softcap, smoothing):
    options = {"bias": normal(rng, 300), "weights": positive(rng, 21), "label_smoothing": smoothing, "z_loss": 0.05}
    check_loss(*draw(rng, (21,), 24, 300, dtype), softcap=softcap, **options)


@pytest.mark.slow
@pytest.mark.parametrize("value", [0, 0.2])
@pytest.mark.parametrize("name", ["label_smoothing", "z_loss"])
def test_a_traced_option_of_the_loss_has_a_gradient(rng, name, value):
    check_loss(*draw(rng, (21,), 16, 70), **{name: np.array(value, np.float32)})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "option",
    [{"softcap": 3}, {"label_smoothing": 0.3}, {"label_smoothing": 1.0}, {"z_loss": 0.1}],
    ids=str,
)
def test_each_option_of_the_loss_alone(rng, option, dtype):
    check_loss(*draw(rng, (23,), 16, 70, dtype), **option)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (5,), (3, 1), (3, 5)], ids=str)
def test_weights_and_temperatures_broadcast(rng, shape):
    arguments = draw(rng, (3, 5), 16, 70)
    check_log_probs(*arguments, temperature=positive(rng, *shape), return_entropy=True)
    check_loss(*arguments, {"floor": 1}, weights=positive(rng, *shape))  # One weight for all has no effect.


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.05, 2, 100.0])
def test_a_python_number_as_the_temperature(rng, temperature):
    check_log_probs(*draw(rng, (15,), 16, 70), temperature=temperature)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "bias"), [("float32", "bfloat16"), ("bfloat16", "bfloat16"), ("bfloat16", "float16")]
)
@pytest.mark.parametrize("form", ["loss", "entropy"])
def test_a_bias_of_any_float_dtype(rng, form, dtype, bias):
    check_form(form, *draw(rng, (15,), 16, 70, dtype), bias=normal(rng, 70, dtype=bias))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "features", "classes"),
    [((), 8, 5), ((1,), 1, 2), ((2, 1, 3), 7, 129), ((4,), 3, 1), ((140,), 130, 17), ((3,), 16, 1031)],
    ids=str,
)
@pytest.mark.parametrize("form", ["loss", "entropy"])
def test_odd_shapes(rng, form, rows, features, classes):
    check_form(form, *draw(rng, rows, features, classes, ignored=0), {"floor": 0.1})


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("form", FORMS)
def test_a_real_vocabulary(rng, form):
    check_form(form, *draw(rng, (70,), 32, 50_257, "bfloat16", True), transpose_weight=True)


@pytest.mark.slow
@given(st.data())
def test_any_size_and_options(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    rows = tuple(data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=2)))
    features, classes = data.draw(st.integers(2, 40)), data.draw(st.integers(2, 400))
    form, is_tied = data.draw(st.sampled_from(FORMS)), data.draw(st.booleans())
    choices = {"bias": normal(rng, classes), "softcap": 5.0}
    if form == "loss":
        choices |= {"weights": positive(rng, *rows), "label_smoothing": 0.1, "z_loss": 0.01}
    else:
        choices |= {"temperature": positive(rng, *rows)}
    keywords = {name: value for name, value in choices.items() if data.draw(st.booleans())}
    arguments = draw(rng, rows, features, classes, "float32", is_tied, data.draw(st.sampled_from([0, 0.3, 0.8])))
    check_form(form, *arguments, {"floor": 0.1}, transpose_weight=is_tied, **keywords)


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion")
def test_eager_calls_agree_with_the_unfused_functions_and_with_optax(rng):
    hidden, weight, labels = draw(rng, (3, 4), 16, 70, ignored=0)
    logits = hidden @ weight
    fused = jbs.linear_log_probs(hidden, weight, labels, temperature=0.7, return_entropy=True)
    for ours, theirs in zip(fused, jbs.log_probs_and_entropy(logits, labels, temperature=0.7), strict=True):
        assert_close(ours, np.asarray(theirs))
    expected = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(labels, 70), 0.1)).mean()
    assert_close(jbs.linear_cross_entropy(hidden, weight, labels, label_smoothing=0.1), np.asarray(expected))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "uint32", "int64"])
def test_labels_of_any_integer_dtype(rng, dtype):
    hidden, weight, labels = draw(rng, (6,), 8, 300, ignored=0)
    labels %= 128
    for fn in (jbs.linear_log_probs, jbs.linear_cross_entropy):
        np.testing.assert_array_equal(fn(hidden, weight, labels.astype(dtype)), fn(hidden, weight, labels))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int32", "bfloat16"])
def test_a_mask_as_the_weights(rng, dtype):
    (hidden, weight, labels), mask = draw(rng, (12,), 8, 30, ignored=0), np.arange(12) % 3 > 0
    loss = jbs.linear_cross_entropy(hidden, weight, labels, weights=mask.astype(jnp.dtype(dtype)))
    assert_close(loss, np.asarray(jbs.linear_cross_entropy(hidden, weight, np.where(mask, labels, -1))))
