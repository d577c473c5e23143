"""Random inputs for attention, and checks of `jbs.attention` against the reference."""

import jax
import jax.numpy as jnp
import numpy as np

import jbs
from tests.attention.reference import dense_attention
from tests.support.reference import TOLERANCE, Input, assert_close, check


def tokens(rng, shape, heads=(2, 1), sizes=(16, 16), batch=(), dtype="float32"):
    """`Input`s for q, k and v. `heads` is `(N, K)`, and `sizes` is `(H, Hv)`."""
    shapes = (shape[0], heads[0], sizes[0]), (shape[1], heads[1], sizes[0]), (shape[1], heads[1], sizes[1])
    return [Input.random(rng, batch + each, dtype=dtype) for each in shapes]


def check_rounded(fn, reference, q, *others, looseness=2, **options):
    """Allows for the rounding of the weights, and of the output that the gradients are made from.

    The gradient of a query with few keys can cancel to less than that. Its neighbours show the size of its terms.
    """
    tolerance = looseness * TOLERANCE[q.values.dtype.name]
    check(fn, reference, q, *others, tolerance=tolerance, floor=0.25, neighbours=3, **options)


def check_attention(qkv, mask=None, visible=True, *, learned=None, looseness=2, **options):
    """Checks the output and the gradients of q, k, v and of the `Input`s in the dict `learned`."""
    learned = learned or {}

    def ours(q, k, v, *values):
        return jbs.attention(q, k, v, mask, **dict(zip(learned, values, strict=True)), **options)

    def reference(q, k, v, *values):
        return dense_attention(q, k, v, visible, **dict(zip(learned, values, strict=True)), **options)[0]

    check_rounded(ours, reference, *qkv, *learned.values(), looseness=looseness)


def probe(length, keys=None, mask=None, **options):
    """The mean index of the keys that each query sees."""
    keys = length if keys is None else keys
    v = jnp.arange(keys, dtype=jnp.float32).reshape(keys, 1, 1)
    return np.asarray(jbs.attention(jnp.zeros((length, 1, 1), "f"), jnp.ones_like(v), v, mask, **options)).ravel()


def kept_weights(shape, heads, batch, **dropout):
    """`[..., N, T, S]`: what dropout multiplies each weight by, read off even weights and one-hot values."""
    q, k = (jnp.zeros((*batch, size, heads, 1)) for size in shape)
    v = jnp.broadcast_to(jnp.eye(shape[1])[:, None], (*k.shape[:-1], shape[1]))
    return np.asarray(jbs.attention(q, k, v, **dropout), np.float64).swapaxes(-3, -2) * shape[1]


def check_with_nan(qkv, mask, visible, *learned, named=dict, transform=jax.jit, **options):
    """Puts NaN in the keys and values that no query sees, and in the queries that see no key.

    `named` makes keyword arguments of the `learned` values.
    """
    is_used = [visible.any((-3, axis))[..., None, None] for axis in (-1, -2, -2)]
    assert not is_used[1].all()
    for x, used in zip(qkv, is_used, strict=True):
        x.values[np.broadcast_to(~used, x.values.shape)] = np.nan

    def ours(q, k, v, *values):
        return jbs.attention(q, k, v, mask, **named(*values), **options)

    def reference(q, k, v, *values):
        cleared = (jnp.where(used, x, 0) for x, used in zip((q, k, v), is_used, strict=True))
        return dense_attention(*cleared, visible, **named(*values), **options)[0]

    check_rounded(ours, reference, *qkv, *learned, transform=transform)


def check_isolated(rng, mask, visible, shape, spoiled, dtype="float32", token=21, transform=jax.jit, **options):
    """With NaN or an infinity in one token of one array, all that the token does not touch keeps its value."""
    arrays = {name: Input.random(rng, shape, dtype=dtype).values for name in ("q", "k", "v", "cotangent")}

    def step(q, k, v, cotangent):
        out, pullback = jax.vjp(lambda *qkv: jbs.attention(*qkv, mask, **options), q, k, v)
        return out, *pullback(cotangent)

    step = transform(step)
    expected, is_token = step(*arrays.values()), np.arange(len(visible)) == token
    queries = visible[:, token] if spoiled in "kv" else is_token
    keys = visible[queries].any(0)
    touched = queries & (spoiled != "cotangent"), queries, keys, keys & (spoiled != "v")
    for value in (np.nan, np.inf):
        arrays[spoiled][token, :, 3] = value
        results = step(*arrays.values())
        for result, clean, is_touched in zip(results, expected, touched, strict=True):
            assert_close(np.asarray(result)[~is_touched], np.asarray(clean)[~is_touched], 4 * TOLERANCE[dtype])
            assert value == np.inf or np.isnan(np.asarray(result, "f")[is_touched]).any((1, 2)).all()


def check_large_scores(rng, shape, size, dtype, mask=None, visible=True, transform=jax.jit, **options):
    """Every score is near `size**2 / 4`, and exact in float32. The softmax depends only on their small differences."""
    q, k, v, g = (rng.integers(-1, 2, shape).astype(jnp.dtype(dtype)) for _ in range(4))
    q[..., 0], k[..., 0] = size, size
    q[..., 1:] *= 2 ** max(int(np.log2(size**2)) - 23, 0)
    k[..., 4:] = 0  # Few terms, so that the tensor cores do not round their sum.

    def step(attend, q, k, v, g):
        out, pullback = jax.vjp(attend, q, k, v)
        dq, dk, dv = pullback(g)
        return out, dq[..., 1:], dk[..., 1:], dv  # The first feature's gradient is only a rounding error times `size`.

    def ours(*arrays):
        return step(lambda *qkv: jbs.attention(*qkv, mask, scale=0.25, **options), *arrays)

    with jax.enable_x64():
        wide = (x.astype(np.float64) for x in (q, k, v, g))
        expected = jax.device_get(step(lambda *qkv: dense_attention(*qkv, visible, scale=0.25)[0], *wide))
    for actual, wanted in zip(transform(ours)(q, k, v, g), expected, strict=True):
        tolerance = 4 * TOLERANCE[dtype] * np.abs(wanted).max()
        np.testing.assert_allclose(np.asarray(actual, np.float64), wanted, rtol=0, atol=tolerance)
