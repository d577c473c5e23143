"""Bad input to the operations on logits raises an error that says what to change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs

pytestmark = pytest.mark.once


LOGITS, INDEX = np.zeros((2, 3, 5), np.float32), np.zeros((2, 3), np.int32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"index": INDEX.astype(np.float32)}, TypeError, "index must be integers, got float32"),
        ({"index": INDEX.astype(bool)}, TypeError, "index must be integers, got bool"),
        ({"index": None}, TypeError, "index must be a dense array, got NoneType"),
        ({"index": INDEX.T}, ValueError, r"index must have shape \(2, 3\).*\(2, 3, 5\), got \(3, 2\)"),
        ({"index": INDEX[0]}, ValueError, r"index must have shape \(2, 3\).*got \(3,\)"),
        ({"index": INDEX[..., None, None]}, ValueError, r"index must have shape.*got \(2, 3, 1, 1\)"),
        ({"index": np.zeros((2, 4, 1), int)}, ValueError, r"index must have shape.*got \(2, 4, 1\)"),
        ({"logits": INDEX}, TypeError, "logits must be float32, bfloat16 or float16, got int32"),
        ({"logits": 1.0}, ValueError, "logits must have at least 1 ax"),
        ({"temperature": 0}, ValueError, r"temperature must be positive, from 1e-30 to 1e\+30, got 0"),
        ({"temperature": np.array([1, -2.0, 1])}, ValueError, "temperature must be positive.*got -2.0"),
        ({"temperature": np.nan}, ValueError, "temperature must be positive.*got nan"),
        ({"temperature": 1e-50}, ValueError, "temperature must be positive.*got 1e-50"),
        ({"temperature": 1j}, TypeError, "temperature must be real numbers"),
        ({"temperature": None}, TypeError, "temperature must be a dense array, got NoneType"),
        ({"temperature": np.ones((2, 3, 1))}, ValueError, r"broadcast to \(2, 3\).*got shape \(2, 3, 1\)"),
        ({"dtype": jnp.int32}, TypeError, "dtype must be float32, bfloat16 or float16, got int32"),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else "",
)
def test_errors(arguments, error, message):
    for fn in (jbs.selective_log_softmax, jbs.log_probs_and_entropy):
        with pytest.raises(error, match=message):
            fn(**{"logits": LOGITS, "index": INDEX, **arguments})


def test_a_vocabulary_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"size of the vocabulary.*2,147,418,112"):
        jax.eval_shape(jbs.entropy_from_logits, jax.ShapeDtypeStruct((2**31,), jnp.bfloat16))
