"""`jbs.attention`: FlashAttention under a sparse mask, with GQA, score modifiers and dropout."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jbs.core import backends
from jbs.core.operation import apply
from jbs.core.precision import resolve_precision
from jbs.masks.mask import MaskLike
from jbs.ops.attention.arguments import Arguments
from jbs.ops.attention.graph import edges
from jbs.ops.attention.graph.operations import graph_attention
from jbs.ops.attention.operations import Attention
from jbs.ops.attention.problem import Structure
from jbs.ops.attention.relative import Relative
from jbs.ops.attention.scores import ScoreTerms, dropout_function
from jbs.sparse.array import BlockSparse


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: MaskLike | None = None,
    *,
    is_causal: bool = False,
    q_offset: ArrayLike = 0,
    q_positions: ArrayLike | None = None,
    kv_positions: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | BlockSparse | None = None,
    alibi_slopes: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    relative: Relative | Sequence[Relative] | None = None,
    score_mod: Callable[..., Any] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    broadcast_dropout: bool = False,
    precision: Any = None,
    reproducible: bool = True,
    return_lse: bool = False,
) -> Any:
    """Softmax attention that skips what the mask excludes and never stores the scores.

    A score is `scale * q . k`, then soft-capped, then plus the bias, ALiBi and relative terms, then
    passed through `score_mod`, then masked. A query that sees no key gives 0. Every floating argument has a gradient.

    Under a layout whose blocks have a side below 16, this is graph attention, which stores a few numbers for each edge.

    Args:
        q: `[..., T, N, H]`, in float32, bfloat16 or float16. `H` is at most 576.
        k: `[..., S, K, H]`, where `K` divides `N`.
        v: `[..., S, K, Hv]`, where `Hv` is at most 512.
        mask: A mask from `jbs.masks`; a `(T, S)` Layout whose batch shape broadcasts against `[..., N]` or
            `[..., K]`; or a boolean array that broadcasts to `[..., N, T, S]`, where True attends.
            Like `q_offset`, it may not add a leading axis to those of `q`, `k` and `v`.
        is_causal: ANDs `masks.causal()` into the mask.
        q_offset: The position of the first query among the keys, a scalar or `[...]`. It may be traced.
        q_positions: `[..., T]` integers in any order, in place of `q_offset`. They are the `i` of masks, ALiBi and
            `score_mod`. A negative one marks an unused slot, which sees no key.
        kv_positions: `[..., S]`, the same for `j`. No query sees a key whose position is negative.
        scale: A scalar, by default `1 / sqrt(H)`.
        bias: Floats that broadcast to `[..., N, T, S]`, or a BlockSparse, whose absent blocks add 0.
        alibi_slopes: `[N]` or `[..., N]`. Adds `-slope * |i - j|`.
        softcap: A positive scalar. The scaled product `x` becomes `softcap * tanh(x / softcap)`.
        sinks: `[N]` or `[..., N]` extra scores that join only the softmax's denominator.
        relative: One `Relative` or several.
        score_mod: `score_mod(score, b, h, i, j)` returns a new score. It gets scalars, as in FlexAttention: the score,
            the batch entry, the query head and the two positions. It is written in `jax.numpy` and may index arrays
            that it closes over, which get gradients. A score of -inf hides its key.
        dropout_rate: The share of the weights to drop, a Python float below 1.
        dropout_key: A PRNG key, needed for dropout. It gives the same pattern on every backend.
        broadcast_dropout: Whether all batch entries and heads drop the same weights.
        precision: For float32, as in `jnp.matmul`.
        reproducible: False lets the backward pass sum the gradient of `q` in any order, so its last bits can vary.
        return_lse: Also returns the float32 `[..., T, N]` log-sum-exp of the scores and sinks.

    Returns:
        `[..., T, N, Hv]` in the dtype of `q`, or that and the log-sum-exp.

    Example:
        >>> q, v = jnp.zeros((4, 1, 8)), jnp.arange(4.0).reshape(4, 1, 1)
        >>> jbs.attention(q, q, v, jbs.masks.window(1)).ravel()
        Array([0. , 0.5, 1.5, 2.5], dtype=float32)
    """
    checked = Arguments(q, k, v, resolve_precision(precision))
    at = checked.coordinates(q_offset, q_positions, kv_positions)
    terms = ScoreTerms(
        checked.scale(scale),
        checked.softcap(softcap),
        checked.bias(bias),
        checked.per_head("alibi_slopes", alibi_slopes),
        checked.relative(relative),
        checked.score_mod(score_mod),
    )
    sinks, rule = checked.sinks(sinks), checked.rule(mask, is_causal, at)
    # The batch shape is now known.
    at, seeds = checked.placed(at), checked.seeds(dropout_rate, dropout_key, broadcast_dropout)
    problem = dataclasses.replace(
        checked.problem(rule, terms, at),
        dropout=None if seeds is None else checked.function(dropout_function(seeds, float(dropout_rate), at)),
        sinks=sinks,
        dropout_rate=float(dropout_rate),
        reproducible=bool(reproducible),
    )
    if edges.is_graph(problem):
        out, lse = graph_attention(edges.on_edges(problem), bool(return_lse))
    else:
        structure, operands = Structure.of(edges.in_tiles(problem))
        out, lse, _ = apply(Attention(backends.choice(), structure), *operands)
    return checked.results(out, lse, problem.head_dim_v, return_lse)
