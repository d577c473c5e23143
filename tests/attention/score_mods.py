"""Score functions that between them read every kind of array."""

import math

import jax.numpy as jnp

import jbs
from tests.attention.checks import check_rounded
from tests.attention.reference import dense_attention
from tests.support.reference import Input

# For each: the function given its arrays, their shapes given (B, N, T, S), and the kinds of array that a kernel then
# reads.
SCORE_MODS = {
    "soft cap": (lambda: lambda x, b, h, i, j: 2 * jnp.tanh(x / 2), lambda *_: [], ""),
    "slopes": (
        lambda slopes: lambda x, b, h, i, j: x - jnp.exp(slopes[h] - 5) * (i - j),
        lambda b, n, t, s: [(n,)],
        "head",
    ),
    "by distance": (
        lambda table: lambda x, b, h, i, j: x + table[h, jnp.clip(i - j, -8, 23) + 8],
        lambda b, n, t, s: [(n, 32)],
        "distance",
    ),
    "large table": (
        lambda table: lambda x, b, h, i, j: x + table[(i - j) // 3 * 7 % 300] * table[j // 2],
        lambda b, n, t, s: [(300,)],
        "distance column",
    ),
    "forgetting": (
        lambda of_q, of_k: lambda x, b, h, i, j: x * jnp.cos(of_q[b, h, i]) - of_k[b, j, h],
        lambda b, n, t, s: [(b, n, t), (b, s, n)],
        "row column",
    ),
    "dense": (lambda bias: lambda x, b, h, i, j: x * bias[h, j, i], lambda b, n, t, s: [(n, s, t)], "entry"),
    "graph": (
        lambda table: lambda x, b, h, i, j: x + table[(i * j + b) % 5, h],
        lambda b, n, t, s: [(5, n)],
        "head table",
    ),
}


def check_score_mod(rng, name, qkv, mask=None, visible=True, transform=None, **options):
    make, shapes, _ = SCORE_MODS[name]
    *batch, queries, heads, _ = qkv[0].values.shape
    dtype = qkv[0].values.dtype
    check_rounded(
        lambda q, k, v, *arrays: jbs.attention(q, k, v, mask, score_mod=make(*arrays), **options),
        lambda q, k, v, *arrays: dense_attention(q, k, v, visible, score_mod=make(*arrays), **options)[0],
        *qkv,
        *(
            Input.random(rng, shape, dtype=dtype)
            for shape in shapes(math.prod(batch), heads, queries, qkv[1].values.shape[-3])
        ),
        looseness=4,
        **({} if transform is None else {"transform": transform}),
    )
