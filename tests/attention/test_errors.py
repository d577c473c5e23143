"""Bad input to attention raises an error that says what to change."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbs
from jbs import masks

pytestmark = pytest.mark.once


def attend(mask=None, q=(32, 4, 8), k=(48, 2, 8), v=None, dtype="float32", **options):
    return lambda: jbs.attention(jnp.ones(q), jnp.ones(k, dtype), jnp.ones(v or k), mask, **options)


def relative(table=(4, 3, 8), queries=32, low=0, **options):
    return attend(relative=jbs.Relative(np.ones(table, "f"), np.arange(queries), np.arange(48), low, 2, **options))


FULL = jbs.Layout.full((16, 16), 16)
CASES = [
    (
        attend(jbs.Layout.full((1024, 1024), 128), (1024, 1, 8), (512, 1, 8)),
        ValueError,
        r"\(1024, 512\).*\(1024, 1024\)",
    ),
    (attend(np.ones((32, 32), bool)), ValueError, r"ending in \(32, 48\), got shape \(32, 32\)"),
    (attend(np.ones((3, 32, 48), bool)), ValueError, "head axis of the mask must have size 1 or 4, got 3"),
    (attend(np.ones((32, 48), "f")), TypeError, "mask must be boolean"),
    (attend(masks.causal), TypeError, "mask must be a mask from jbs.masks.*got function"),
    (attend(masks.segments(np.arange(32))), ValueError, "needs kv_ids"),
    (attend(masks.segments(np.arange(32), np.arange(40))), ValueError, r"kv_ids must be \[..., 48\]"),
    (attend(masks.prefix([1, 2, 3]), q=(2, 32, 4, 8)), ValueError, r"has \(2,\), the mask has \(3,\)"),
    (attend(masks.from_fn(lambda i, j: i - j)), TypeError, "must return booleans, got int32"),
    (
        attend(masks.from_fn(lambda i, j: i < j, capacity=1)),
        ValueError,
        "2 partial 16 x 16 tiles, more than capacity=1",
    ),
    (attend(k=(48, 3, 8)), ValueError, "the 3 heads of k must divide the 4 heads of q"),
    (attend(k=(48, 2, 4)), ValueError, "the same head size"),
    (attend(v=(40, 2, 8)), ValueError, "the same numbers of tokens and heads"),
    (attend(v=(48, 2, 513)), ValueError, "of v must be from 1 to 512"),
    (attend(q=(48, 2, 577), k=(48, 2, 577)), ValueError, "of q and k must be from 1 to 576"),
    (attend(q=(32, 8)), ValueError, r"\[..., tokens, heads, head size\]"),
    (attend(dtype="bfloat16"), TypeError, "one dtype, got float32, bfloat16 and float32"),
    (attend(dropout_rate=0.1), ValueError, "needs a dropout_key"),
    (attend(dropout_rate=0.1, dropout_key=0), TypeError, "dropout_key must be one PRNG key"),
    (attend(dropout_rate=0.1, dropout_key=np.ones((3, 2), np.uint32)), TypeError, "must be one PRNG key"),
    (attend(masks.causal(), q=(2, 32, 4, 8), q_offset=[1, 2, 3]), ValueError, r"has \(2,\), q_offset has \(3,\)"),
    (attend(masks.lengths(kv=np.ones((3, 1), int)), q=(3, 32, 4, 8)), ValueError, r"mask has batch shape \(3, 1\)"),
    (attend(q=(3, 32, 4, 8), q_offset=np.ones((3, 1), int)), ValueError, r"q_offset has batch shape \(3, 1\)"),
    (attend(masks.causal(), q=(7, 4, 8), q_offset=np.arange(7)), ValueError, r"add an axis to the \(\) of q"),
    (attend(masks.window(np.arange(32))), ValueError, r"the mask has batch shape \(32,\)"),
    (attend(np.ones((3, 1, 32, 48), bool)), ValueError, r"the mask has batch shape \(3,\)"),
    (relative(kv_valid=np.ones((3, 48), bool)), ValueError, "kv_valid has batch shape"),
    (
        lambda: jbs.softmax(jbs.to_sparse(jnp.ones((3, 16, 16)), FULL), where=masks.prefix([1, 2, 3])),
        ValueError,
        "where has",
    ),
    (attend(functools.reduce(operator.or_, map(masks.window, range(1500)))), ValueError, "over 64 terms"),
    (attend(dtype="complex64"), TypeError, "k must be float32.*real and imaginary parts apart"),
    (attend(dropout_rate=1.0), ValueError, "at least 0 and below 1"),
    (attend(q_offset=0.5), TypeError, "q_offset must be integers"),
    (attend(q_offset=2**30), ValueError, "q_offset must be within"),
    (attend(softcap=0), ValueError, "softcap must be positive"),
    (attend(scale=np.ones(4)), TypeError, "scale must be a real scalar"),
    (attend(sinks=np.ones(2)), ValueError, r"sinks must be \[..., 4\]"),
    (attend(alibi_slopes=np.ones((4, 1, 1))), ValueError, r"heads of q last, got shape \(4, 1, 1\)"),
    (attend(bias=np.ones((48, 32))), ValueError, "bias must broadcast"),
    (attend(bias=np.ones((32, 48), bool)), TypeError, "belongs in mask="),
    (relative(table=(4, 4, 8)), ValueError, r"\(4, 3, 8\), got \(4, 4, 8\)"),
    (relative(queries=31), ValueError, r"q_positions must be \[..., 32\]"),
    (relative(low=3), ValueError, "low <= high"),
    (relative(kv_valid=np.ones(48)), TypeError, "kv_valid must be boolean"),
    (
        lambda: jax.grad(lambda x: jax.grad(lambda x: jbs.attention(x, x, x).sum())(x).sum())(jnp.ones((2, 1, 2))),
        NotImplementedError,
        "no second derivative",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        jax.make_jaxpr(call)()
