"""Fused attention under a sparse mask."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jbs.core import backends
from jbs.core.operation import apply
from jbs.core.precision import resolve_precision
from jbs.masks.mask import MaskLike
from jbs.ops.attention.arguments import Arguments
from jbs.ops.attention.operations import Attention
from jbs.ops.attention.problem import Parts, Problem
from jbs.ops.attention.relative import Relative
from jbs.sparse.array import BlockSparse


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: MaskLike | None = None,
    *,
    is_causal: bool = False,
    q_offset: ArrayLike = 0,
    scale: ArrayLike | None = None,
    bias: ArrayLike | BlockSparse | None = None,
    alibi_slopes: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    relative: Relative | Sequence[Relative] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    broadcast_dropout: bool = False,
    precision: Any = None,
    reproducible: bool = True,
    return_lse: bool = False,
) -> Any:
    """Softmax attention that skips what the mask excludes and never stores the scores.

    A score is `scale * q . k`, then soft-capped, then plus the bias, ALiBi and relative terms, then
    masked. A query that sees no key gives 0. Every floating argument has a gradient.

    Args:
        q: `[..., T, N, H]`, in float32, bfloat16 or float16. Head sizes run from 1 to 256.
        k: `[..., S, K, H]`, where `K` divides `N`.
        v: `[..., S, K, Hv]`.
        mask: A mask from `jbs.masks`; a `(T, S)` Layout whose batch shape broadcasts against `[..., N]` or
            `[..., K]`; or a boolean array that broadcasts to `[..., N, T, S]`, where True attends.
            Like `q_offset`, it may not add a leading axis to those of `q`, `k` and `v`.
        is_causal: ANDs `masks.causal()` into the mask.
        q_offset: The position of the first query among the keys, a scalar or `[...]`. It may be traced.
        scale: A scalar, by default `1 / sqrt(H)`.
        bias: Floats that broadcast to `[..., N, T, S]`, or a BlockSparse, whose absent blocks add 0.
        alibi_slopes: `[N]` or `[..., N]`. Adds `-slope * |i - j|`.
        softcap: A positive scalar. The scaled product `x` becomes `softcap * tanh(x / softcap)`.
        sinks: `[N]` or `[..., N]` logits that join only the denominator.
        relative: One `Relative` or several.
        dropout_rate: The share of the weights to drop, a Python float below 1.
        dropout_key: A PRNG key, needed for dropout. It gives the same pattern on every backend.
        broadcast_dropout: Whether all batch entries and heads drop the same weights.
        precision: For float32, as in `jnp.matmul`.
        reproducible: False allows a faster backward pass, in which the last bits of the gradient of `q` can vary.
        return_lse: Also returns the float32 `[..., T, N]` log-sum-exp of the scores and sinks.

    Returns:
        `[..., T, N, Hv]` in the dtype of `q`, or that and the log-sum-exp.

    Example:
        >>> q, v = jnp.zeros((4, 1, 8)), jnp.arange(4.0).reshape(4, 1, 1)
        >>> jbs.attention(q, q, v, jbs.masks.window(1)).ravel()
        Array([0. , 0.5, 1.5, 2.5], dtype=float32)
    """
    given = Arguments(q, k, v, resolve_precision(precision))
    logits, distances = given.relative(relative)
    problem = Problem(
        q=_folded(given.q),
        k=_folded(given.k),
        v=_folded(given.v),
        rule=given.rule(mask, is_causal, q_offset),
        scale=given.scale(scale),
        softcap=given.softcap(softcap),
        slopes=given.per_head("alibi_slopes", alibi_slopes),
        sinks=given.per_head("sinks", sinks),
        offset=given.offset(q_offset, is_needed=alibi_slopes is not None),
        bias=given.bias(bias),
        logits=logits,
        distances=distances,
        seeds=given.seeds(dropout_rate, dropout_key, broadcast_dropout),  # last, when the batch shape is known
        heads=given.heads,
        dropout_rate=float(dropout_rate),
        precision=given.precision,
        reproducible=bool(reproducible),
    )
    parts, operands = Parts.of(problem)
    out, lse, _ = apply(Attention(backends.choice(), parts), *operands)
    per_query = (*given.batch, given.query_heads, given.shape[0])
    out = out.reshape((*given.batch, given.shape[0], given.query_heads, problem.value_size))
    return (out, lse.reshape(per_query).mT) if return_lse else out


def _folded(x: jax.Array) -> jax.Array:
    return jnp.expand_dims(jax.lax.collapse(x, -2), (-4, -3))
