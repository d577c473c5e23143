"""Bad arguments raise an error that names them."""

import jax
import numpy as np
import pytest

import jbs
from jbs import masks
from tests.support.errors import check_refused, ones

pytestmark = pytest.mark.once

Q, K, INDICES = ones(16, 4, 8), ones(32, 2, 8), ones(16, 2, 3, dtype=np.int32)


def attend(**changes):
    return jbs.selected_attention(**{"q": Q, "k": K, "v": K, "indices": INDICES, **changes})


def select(**changes):
    return jbs.top_keys(**{"q": Q, "k": K, "n": 3, **changes})


@pytest.mark.parametrize("operation", [attend, select])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block": 0}, ValueError, "block must be a power of two from 1 to 128, got 0"),
        ({"block": 48}, ValueError, "block must be a power of two"),
        ({"block": 256}, ValueError, "block must be a power of two"),
        ({"block": 2.0}, TypeError, "block"),
        ({"q": ones(16, 8)}, ValueError, r"q.*\[..., tokens, heads, head size\]"),
        ({"q": ones(16, 3, 8)}, ValueError, "the 2 heads of k must divide the 3 heads of q"),
        ({"q": ones(16, 4, 9)}, ValueError, "q and k must have the same head size"),
        ({"q": ones(16, 4, 8, dtype=np.float16)}, TypeError, "one dtype"),
        ({"q": ones(16, 4, 8, dtype=np.int32)}, TypeError, "q must"),
        ({"scale": ones(4)}, TypeError, "scale must be a real scalar"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"q_offset": 0.5}, TypeError, "q_offset"),
        ({"mask": ones(16, 32, dtype=bool)}, TypeError, "the mask cannot be .* a boolean array"),
        ({"mask": jbs.Layout.from_mask([[1, 0]], 16)}, TypeError, "the mask cannot be a layout"),
        ({"mask": masks.causal() | masks.from_fn(lambda i, j: i > j)}, TypeError, "the mask cannot be .* from_fn"),
        ({"mask": masks.from_mod(lambda b, h, i, j: j > h)}, ValueError, "must not depend on the head"),
    ],
)
def test_arguments_of_both(operation, changes, error, message):
    check_refused(lambda: operation(**changes), error, message)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": ones(16, 2, 3)}, TypeError, "indices must be integers, got float32"),
        ({"indices": ones(16, 2, 3, dtype=bool)}, TypeError, "indices must be integers"),
        ({"indices": INDICES[:, 0]}, ValueError, r"indices must be .* here \[..., 16, 2 or 1, n\]"),
        ({"indices": INDICES[1:]}, ValueError, r"indices must be .* got shape \(15, 2, 3\)"),
        ({"indices": INDICES.repeat(2, 1)}, ValueError, "indices must be .* key heads or 1"),
        ({"indices": INDICES.repeat(3000, 2), "block": 128}, ValueError, "n times block"),
        ({"indices": np.stack([INDICES] * 3), "q": np.stack([Q] * 2)}, ValueError, "indices"),
        ({"v": None}, ValueError, "with v=None, value_size must say"),
        ({"v": None, "value_size": 9}, ValueError, "value_size"),
        ({"v": None, "value_size": 0}, ValueError, "from 1 to 512"),
        ({"value_size": 4}, ValueError, "value_size is for v=None"),
        ({"v": K[1:]}, ValueError, "k and v must have the same numbers of tokens"),
        ({"v": ones(32, 2, 513)}, ValueError, "v must be from 1 to 512"),
        ({"q": ones(16, 4, 577), "k": ones(32, 2, 577)}, ValueError, "q and k must be from 1 to 576"),
    ],
)
def test_selected_attention(changes, error, message):
    check_refused(lambda: attend(**changes), error, message)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"n": -1}, ValueError, r"\bn must"),
        ({"n": 2.5}, TypeError, r"\bn must"),
        ({"first": 2, "local": 2}, ValueError, "first and local count towards n"),
        ({"first": -1}, ValueError, "first"),
        ({"local": -1}, ValueError, "local"),
        ({"relu": True, "lse": ones(16, 4)}, ValueError, "relu and lse"),
        ({"weights": ones(16, 2)}, ValueError, r"weights must be \[..., 16, 4\]"),
        ({"weights": ones(16, 4, dtype=bool)}, TypeError, "weights"),
        ({"lse": ones(4, 16)}, ValueError, r"lse must be \[..., 16, 4\]"),
        ({"block": 8, "stride": 3}, ValueError, "stride must divide"),
        ({"block": 8, "stride": 0}, ValueError, "stride must divide"),
        ({"block": 8, "stride": 4, "span": 6}, ValueError, "stride must divide"),
        ({"block": 8}, ValueError, "k has 32 rows, .* pool the keys"),
        ({"block": 8, "num_keys": 1000}, ValueError, "k has 32 rows, but 1000 keys"),
    ],
)
def test_top_keys(changes, error, message):
    check_refused(lambda: select(**changes), error, message)


def test_sizes_cannot_be_traced():
    for operation, name in ((attend, "block"), (select, "n")):
        with pytest.raises(TypeError, match=rf"\b{name} sets a shape"):
            jax.jit(operation)(**{name: 2})


def test_forward_mode_is_refused():
    with pytest.raises(NotImplementedError, match="selected_attention has no forward-mode derivative"):
        jax.jvp(lambda q: attend(q=q), (Q,), (Q,))
