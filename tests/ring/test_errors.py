"""Bad input to `ring_attention` and `zigzag`, and the message that it must raise."""

import jax
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.support.errors import check_refused, ones
from tests.support.ranks import AXIS, on_ranks

pytestmark = pytest.mark.once
X, IDS = ones(4, 2, 8), ones(4, dtype=np.int32)
BY_POSITION = TypeError, "must go by position"

REFUSED = {
    "other tokens": (lambda x: {"k": X[:3], "v": X[:3]}, ValueError, "q and k must be of the same tokens"),
    "segments": (lambda x: {"mask": masks.causal() & masks.segments(IDS)}, *BY_POSITION),
    "lengths": (lambda x: {"mask": ~masks.lengths(kv=3)}, *BY_POSITION),
    "layout": (lambda x: {"mask": jbs.Layout.full((16, 16), 16)}, *BY_POSITION),
    "boolean array": (lambda x: {"mask": ones(4, 4, dtype=bool)}, *BY_POSITION),
    "closure": (
        lambda x: {"mask": masks.from_fn(lambda i, j: j < x[0, 0, 0].astype(int))},
        TypeError,
        "not close over them",
    ),
    "all positions": (lambda x: {"positions": np.arange(16)}, ValueError, "positions"),
    "float positions": (lambda x: {"positions": ones(4)}, TypeError, "positions"),
    "all ids": (lambda x: {"segment_ids": np.arange(16)}, ValueError, "segment_ids"),
    "no axis": (lambda x: {"axis_name": None}, ValueError, "axis_name must name the mesh axis"),
    "another axis": (lambda x: {"axis_name": "other"}, ValueError, "axes of an enclosing jax.shard_map, got 'other'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_arguments(name):
    options, error, message = REFUSED[name]

    def own(x):
        return jbs.ring_attention(**{"q": x, "k": x, "v": x, "axis_name": AXIS} | options(x))

    with pytest.raises(error, match=message):
        jax.eval_shape(on_ranks(own, (0,), 0), ones(16, 2, 8))


def test_a_call_outside_shard_map():
    check_refused(lambda: jbs.ring_attention(X, X, X, axis_name="x"), ValueError, "enclosing jax.shard_map")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((10, 4), ValueError, "devices must divide length, 10, got 4"),
        ((8, 0), ValueError, "devices must divide"),
        ((-8, 2), ValueError, "length"),
        ((2**40, 2), ValueError, "length"),
        ((8.0, 2), TypeError, "length"),
    ],
)
def test_zigzag(arguments, error, message):
    check_refused(lambda: jbs.zigzag(*arguments), error, message)
