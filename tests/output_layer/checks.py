"""Random arguments for the output layer, and the checks of both functions against the references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from tests.output_layer.reference import dense_cross_entropy, dense_log_probs
from tests.support.float64 import in_float64
from tests.support.reference import TOLERANCE, Input, assert_close


def draw(rng, rows, features, classes, dtype="float32", transpose_weight=False, ignored=0.25):
    """`hidden`, `weight` and labels. Logits have a deviation of 2, and a row without a label holds NaN."""
    hidden = rng.normal(size=(*rows, features))
    weight = 2 * rng.normal(size=(features, classes)) / max(features, 1) ** 0.5
    labels = rng.integers(classes, size=rows)
    if labels.size > 1:
        labels.flat[[0, -1]] = classes - 1, 0
    labels = np.where(rng.random(rows) < ignored, rng.choice([-1, -100], rows), labels).astype(np.int32)
    hidden[labels < 0] = np.nan
    weight = np.ascontiguousarray(weight.T) if transpose_weight else weight
    return hidden.astype(jnp.dtype(dtype)), weight.astype(jnp.dtype(dtype)), labels


def on_a_grid(rng, rows, classes, dtype, features=16):
    """Arguments whose logits are exact in float32, however far they are shifted. Feature 0 is free for the shifts."""
    hidden = rng.integers(-4, 5, (rows, features)) / 4
    weight = rng.integers(-4, 5, (features, classes)) / 2 ** (features.bit_length() // 2)
    hidden[:, 0], weight[0] = 0, 0
    labels = rng.integers(classes, size=rows, dtype=np.int32)
    return hidden.astype(jnp.dtype(dtype)), weight.astype(jnp.dtype(dtype)), labels


def normal(rng, *shape, dtype="float32"):
    return Input.random(rng, shape, dtype=dtype).values


def positive(rng, *shape):
    return np.asarray(rng.uniform(0.5, 1.5, shape), np.float32)


def stacked(results):
    return jnp.stack(results) if isinstance(results, tuple) else results


def with_gradients(fn, keywords):
    """Takes the labels, the floating arrays by name, and a cotangent. Returns the gradients, and the "result"."""

    def both(labels, arrays, cotangent):
        def call(arrays):
            others = {name: x for name, x in arrays.items() if name not in ("hidden", "weight")}
            return stacked(fn(arrays["hidden"], arrays["weight"], labels, **keywords | others))

        result, pullback = jax.vjp(call, arrays)
        return {"result": result, **pullback(cotangent)[0]}

    return both


def arguments_of(fn, hidden, weight, labels, keywords):
    """The arguments of `with_gradients(fn, keywords)`. A mean is scaled up, to stay in float16's range."""
    arrays = {name: x for name, x in keywords.items() if isinstance(x, np.ndarray)}
    shape = jax.eval_shape(lambda: stacked(fn(hidden, weight, labels, **keywords))).shape
    cotangent = normal(np.random.default_rng(1), *shape) * np.float32(1 if shape else max(labels.size, 1))
    return labels, arrays | {"hidden": hidden, "weight": weight}, cotangent


def _check(fns, hidden, weight, labels, keywords, options):
    """The labels are traced. Keywords that are arrays are traced too, and their gradients are checked.

    The results must have float32's precision. So must every float32 gradient but the bias's, which is a sum of the
    logits' gradients, and those are stored in the dtype of `hidden`.
    """
    options, arguments = dict(options or {}), arguments_of(fns[0], hidden, weight, labels, keywords)
    ours, reference = (with_gradients(fn, keywords) for fn in fns)
    expected = in_float64(reference, *arguments)
    for name, actual in options.pop("transform", jax.jit)(ours)(*arguments).items():
        assert actual.dtype == (np.float32 if name == "result" else arguments[1][name].dtype), name
        dtypes = {actual.dtype, hidden.dtype} if name == "bias" else {actual.dtype}
        assert_close(actual, expected[name], max(TOLERANCE[dtype.name] for dtype in dtypes), **options)


def check_log_probs(hidden, weight, index, options=None, **keywords):
    """`options` are a `floor` and a `transform` as for `check`, and `keywords` are for `jbs.linear_log_probs`."""
    _check((jbs.linear_log_probs, dense_log_probs), hidden, weight, index, keywords, options)


def check_loss(hidden, weight, labels, options=None, **keywords):
    """The same for `jbs.linear_cross_entropy`."""
    _check((jbs.linear_cross_entropy, dense_cross_entropy), hidden, weight, labels, keywords, options)


def check_form(form, hidden, weight, labels, options=None, **keywords):
    _check(functions_of(form), hidden, weight, labels, keywords, options)


FORMS = ["loss", "log-probabilities", "entropy"]


def functions_of(form):
    """jbs's function for that form, and its reference."""
    if form == "loss":
        return jbs.linear_cross_entropy, dense_cross_entropy
    fns = jbs.linear_log_probs, dense_log_probs
    return [functools.partial(fn, return_entropy=form == "entropy") for fn in fns]


def _with_entropy(fn):
    def call(hidden, weight, bias, temperature, index):
        return jnp.stack(fn(hidden, weight, index, bias=bias, temperature=temperature, return_entropy=True), -1)

    return call


def _with_weights(fn):
    def call(hidden, weight, bias, weights, labels):
        return fn(hidden, weight, labels, bias=bias, weights=weights, label_smoothing=0.1, z_loss=0.01)

    return call


# jbs's function and its reference, with every array as a positional argument.
POSITIONAL = {
    "entropy": (_with_entropy(jbs.linear_log_probs), _with_entropy(dense_log_probs)),
    "loss": (_with_weights(jbs.linear_cross_entropy), _with_weights(dense_cross_entropy)),
}


def positional_arguments(rng, rows=(9,), features=16, classes=37):
    """Arguments for `POSITIONAL`. They hold no NaN, so that one example's labels can go with another's rows."""
    hidden, weight, labels = draw(rng, rows, features, classes)
    return [np.nan_to_num(hidden, nan=0.5), weight, normal(rng, classes), positive(rng, *rows), labels]
