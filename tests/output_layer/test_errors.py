"""Bad input to the output layer raises an error that names the argument."""

import jax
import numpy as np
import pytest

import jbs
from tests.support.errors import check_refused, ones

pytestmark = pytest.mark.once

LABELS = np.zeros((2, 3), np.int32)
FUNCTIONS = {"index": jbs.linear_log_probs, "labels": jbs.linear_cross_entropy}


def errors(*cases):
    return pytest.mark.parametrize(
        ("change", "error", "message"), cases, ids=lambda value: "".join(value) if isinstance(value, dict) else ""
    )


def call(name, change):
    """`name` is what the function calls its labels."""
    return lambda: FUNCTIONS[name](**{"hidden": ones(2, 3, 4), "weight": ones(4, 5), name: LABELS} | change)


@errors(
    ({"hidden": ones(2, 3, 4, dtype=np.int32)}, TypeError, "hidden must be float32, bfloat16 or float16, got int32"),
    ({"hidden": 1.0}, ValueError, "hidden must have at least 1 ax"),
    ({"weight": None}, TypeError, "weight must be a dense array, got NoneType"),
    ({"weight": ones(4, 5, dtype=np.float16)}, TypeError, "hidden and weight.*float32 and float16"),
    ({"weight": ones(5, 4)}, ValueError, r"weight must be \[4, V\].*\(5, 4\); pass transpose_weight=True"),
    ({"transpose_weight": True}, ValueError, r"weight.*\(4, 5\)"),
    ({"weight": ones(4)}, ValueError, r"weight.*\(4,\)"),
    ({"weight": ones(2, 4, 5)}, ValueError, r"weight.*\(2, 4, 5\)"),
    ({"bias": ones(4)}, ValueError, r"bias.*\(4,\)"),
    ({"bias": ones(3, 5)}, ValueError, r"bias.*\(3, 5\)"),
    ({"bias": ones(5, dtype=np.int32)}, TypeError, "bias.*int32"),
    ({"softcap": 0}, ValueError, "softcap"),
    ({"softcap": -1.0}, ValueError, "softcap"),
    ({"softcap": np.nan}, ValueError, "softcap"),
    ({"softcap": "30"}, TypeError, "softcap"),
)
def test_either_function(change, error, message):
    for name in FUNCTIONS:
        check_refused(call(name, change), error, message)


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        (np.float32(LABELS), TypeError, "must be integers, got float32"),
        (LABELS > 0, TypeError, "must be integers, got bool"),
        (None, TypeError, "must be a dense array, got NoneType"),
        (LABELS.T, ValueError, r".*\(2, 3\).*\(3, 2\)"),
        (LABELS[..., None], ValueError, r".*\(2, 3\).*\(2, 3, 1\)"),
    ],
    ids=["float", "bool", "None", "transposed", "extra axis"],
)
def test_labels(labels, error, message):
    for name in FUNCTIONS:
        check_refused(call(name, {name: labels}), error, f"{name} {message}")


@errors(
    ({"temperature": 0}, ValueError, "temperature must be positive.*got 0"),
    ({"temperature": np.array([1, -2.0, 1])}, ValueError, "temperature must be positive.*got -2.0"),
    ({"temperature": 1j}, TypeError, "temperature must be real numbers"),
    ({"temperature": ones(2, 3, 1)}, ValueError, r"temperature.*\(2, 3\).*\(2, 3, 1\)"),
)
def test_log_probs(change, error, message):
    check_refused(call("index", change), error, message)


@errors(
    ({"weights": ones(2)}, ValueError, r"weights must broadcast to \(2, 3\).*got shape \(2,\)"),
    ({"weights": ones(4, 2, 3)}, ValueError, r"weights must broadcast to \(2, 3\).*got shape \(4, 2, 3\)"),
    ({"weights": 1j}, TypeError, "weights must be real"),
    ({"label_smoothing": -0.1}, ValueError, "label_smoothing.*-0.1"),
    ({"label_smoothing": 1.5}, ValueError, "label_smoothing.*1.5"),
    ({"z_loss": np.nan}, ValueError, "z_loss"),
)
def test_cross_entropy(change, error, message):
    check_refused(call("labels", change), error, message)


def test_softcap_may_not_be_traced():
    with pytest.raises(TypeError, match=r"softcap.*Python number"):
        jax.make_jaxpr(lambda value: call("labels", {"softcap": value})())(0.5)
