"""The xla backend: gathers the keys of a few tokens at a time, and scores a few tokens at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Shape
from jbs.core.derivative import summed_to
from jbs.ops.attention.merge import exp_below
from jbs.ops.attention.problem import Problem, Shapes, Statistics
from jbs.ops.attention.selected import ranking
from jbs.ops.attention.selected.problem import GroupProblem, ScoringProblem, SelectedProblem
from jbs.ops.attention.selected.selections import distinct, refined
from jbs.ops.attention.xla_scores import product
from jbs.ops.common import panels
from jbs.sparse import padding

# About how many gathered entries, or scores, a step holds.
_ENTRIES_PER_STEP = 2**22


def _queries(problem: Problem, x: jax.Array, tokens: jax.Array) -> jax.Array:
    """Some tokens of q or dout as `[..., K, tokens, G, head size]`, with zeros past the end."""
    rows = jnp.take(x[..., 0, 0, :, :], tokens, axis=-2, mode="fill", fill_value=0)
    return rows.reshape((*rows.shape[:-1], *problem.heads, -1)).swapaxes(-4, -3).astype(jnp.float32)


def _per_query(x: jax.Array, tokens: jax.Array) -> jax.Array:
    """Some tokens of a `[..., K, G, 1, T]` array as `[..., K, tokens, G, 1]`."""
    return jnp.moveaxis(jnp.take(x, tokens, axis=-1, mode="fill", fill_value=0), -1, -3)


def _by_head(problem: Problem, x: jax.Array) -> jax.Array:
    """k or v as `[batch entries, S, K, head size]`."""
    return x.reshape(-1, x.shape[-2], problem.heads[0], x.shape[-1] // problem.heads[0])


def _key_index(shape: Shape, keys: jax.Array, key_heads: int) -> tuple[jax.Array, ...]:
    """Where `[..., K, tokens, slots]` keys lie in the `_by_head` form of an array of that shape."""
    return jnp.arange(math.prod(shape[:-4])).reshape((*shape[:-4], 1, 1, 1)), keys, jnp.arange(key_heads)[:, None, None]


def _traced_scale(problem: GroupProblem) -> Any:
    return 1 if problem.traced_scale is None else problem.traced_scale


def _key_lists(problem: SelectedProblem, tokens: jax.Array) -> jax.Array:
    """The distinct keys that some tokens select and see, `[..., K, tokens, slots]`. Unused slots hold the key count."""
    indices, end = jnp.take(problem.indices, tokens, axis=-2, mode="clip"), problem.shape[1]
    keys = refined(distinct(indices, -(-end // problem.block)), problem.block, end)
    is_visible = problem.rule.visible_at(padding.with_rank(tokens[:, None, None], keys.ndim + 1), keys[..., None, :])
    return jnp.where(is_visible[..., 0, :], keys, end)[..., 0, :, :]


def _main_loop(problem: SelectedProblem, batch: Shape, update: Callable[..., Any], state: Any) -> Any:
    """Runs `state = update(tokens, keys, (q, k, v), scores, state)` on each chunk of the tokens."""
    (length, end), slots = problem.shape, problem.indices.shape[-1] * problem.block
    per_token = math.prod(batch[:-1]) * slots * max(problem.head_dim, problem.head_dim_v, problem.heads[1])
    size = min(max(_ENTRIES_PER_STEP // per_token, 1), length)

    def gathered(x: jax.Array, keys: jax.Array) -> jax.Array:
        rows = _by_head(problem, x).at[_key_index(x.shape, keys, problem.heads[0])]
        return rows.get(mode="fill", fill_value=0).astype(jnp.float32)

    def step(chunk: jax.Array, state: Any) -> Any:
        tokens = chunk * size + jnp.arange(size, dtype=jnp.int32)
        keys = _key_lists(problem, tokens)
        q, k = _queries(problem, problem.q, tokens), gathered(problem.k, keys)
        v = k[..., : problem.head_dim_v] if problem.v is None else gathered(problem.v, keys)
        scores = product(problem, q, k.mT) * _traced_scale(problem) * problem.scale
        scores = jnp.where(keys[..., None, :] < end, scores, -jnp.inf)
        return update(tokens, keys, (q, k, v), scores, state)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(-(-length // size)), step, state)


def _with_tokens(array: jax.Array, tokens: jax.Array, values: jax.Array) -> jax.Array:
    """Writes `[..., K, tokens, G, width]` values into a `[..., T, K, G, width]` array."""
    return array.at[..., tokens, :, :, :].set(values.swapaxes(-4, -3).astype(array.dtype), mode="drop")


@jax.numpy_rank_promotion("allow")
def forward(problem: SelectedProblem) -> tuple[jax.Array, jax.Array, jax.Array]:
    def update(tokens: jax.Array, keys: jax.Array, rows: Any, scores: jax.Array, state: Any) -> Any:
        row_max = scores.max(-1, keepdims=True)
        weights = exp_below(scores, row_max)
        row_sum = weights.sum(-1, keepdims=True)
        out = product(problem, weights, rows[2]) / jnp.where(row_sum == 0, 1, row_sum)
        return [_with_tokens(array, tokens, x) for array, x in zip(state, (out, row_max, row_sum), strict=True)]

    shape = (*problem.batch[:-2], problem.shape[0], *problem.heads)
    zeros = panels.accumulator((*shape, 1), problem.q)
    initial = [zeros.astype(problem.q.dtype).repeat(problem.head_dim_v, -1), zeros, zeros]
    out, row_max, row_sum = _main_loop(problem, problem.batch, update, initial)
    return out.reshape(problem.output.shape), jnp.moveaxis(row_max, -4, -1), jnp.moveaxis(row_sum, -4, -1)


@jax.numpy_rank_promotion("allow")
def backward(
    problem: SelectedProblem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: Shapes
) -> dict[str, jax.Array]:
    def update(tokens: jax.Array, keys: jax.Array, rows: Any, scores: jax.Array, sums: Any) -> Any:
        (q, k, v), cotangent, is_seen = rows, _queries(problem, dout, tokens), scores != -jnp.inf
        lse, delta, residue = (_per_query(x, tokens) for x in stats[:3])
        weights = jnp.where(is_seen, jnp.exp(scores - lse - residue), 0)
        dscores = jnp.where(is_seen, weights * (product(problem, cotangent, v.mT) - delta) * problem.scale, 0)
        parts = {
            "k": product(problem, dscores.mT, q) * _traced_scale(problem),
            "v": product(problem, weights.mT, cotangent),
        }
        if problem.v is None:
            parts["k"] = parts["k"].at[..., : problem.head_dim_v].add(parts["v"])
        keys = jnp.broadcast_to(keys, batch[:-1] + keys.shape[-2:])
        return {
            name: _with_tokens(x, tokens, product(problem, dscores, k))
            if name == "q"
            else x.at[_key_index(wanted[name].shape, keys, problem.heads[0])].add(parts[name], mode="drop")
            for name, x in sums.items()
        }

    sums = {name: _by_head(problem, panels.accumulator(x.shape, dout)) for name, x in wanted.items() if name != "q"}
    if "q" in wanted:
        sums["q"] = panels.accumulator((*batch[:-2], problem.shape[0], *problem.heads, problem.head_dim), dout)
    sums = _main_loop(problem, batch, update, sums)
    if "q" in wanted:
        sums["q"] = summed_to(sums["q"], wanted["q"].shape[:-4])
    return {name: sums[name].reshape(x.shape).astype(x.dtype) for name, x in wanted.items()}


def _key_scores(problem: ScoringProblem, size: int, first: jax.Array) -> jax.Array:
    tokens = first + jnp.arange(size, dtype=jnp.int32)
    k = problem.k.reshape((*problem.k.shape[:-4], problem.k.shape[-2], problem.heads[0], -1))
    q = _queries(problem, problem.q, tokens)
    scores = jnp.einsum("...ktgh,...ckh->...ktgc", q, k.astype(jnp.float32), precision=problem.precision)
    if problem.lse is not None:
        scores = jnp.exp(scores * _traced_scale(problem) * problem.scale - _per_query(problem.lse, tokens))
    if problem.relu:
        scores = jnp.maximum(scores, 0)
    if problem.weights is not None:
        scores *= _per_query(problem.weights, tokens)
    starts = jnp.arange(k.shape[-3], dtype=jnp.int32) * problem.pooling.stride
    is_scored = jnp.logical_and(*ranking.visible_ends(problem, tokens, starts, problem.pooling.span))
    scores = jnp.where(is_scored, ranking.finite(scores.sum(-2))[..., None, :, :], -jnp.inf)
    return jnp.broadcast_to(scores, problem.indices.shape[:-2] + scores.shape[-2:])


def _top_k(scores: jax.Array, count: int) -> jax.Array:
    width = scores.shape[-1]
    best, columns = jax.lax.top_k(jnp.where(scores == 0, 0, scores), min(count, width))  # It ranks -0 below 0.
    columns = jnp.sort(jnp.where(best == -jnp.inf, width, columns))
    edges = [(0, 0)] * (scores.ndim - 1) + [(0, count - columns.shape[-1])]
    return jnp.pad(jnp.where(columns == width, -1, columns), edges, constant_values=-1)


@jax.numpy_rank_promotion("allow")
def top_keys(problem: ScoringProblem) -> jax.Array:
    size = min(max(_ENTRIES_PER_STEP // (math.prod(problem.batch) * max(problem.k.shape[-2], 1)), 1), problem.shape[0])
    return ranking.best_blocks(problem, size, functools.partial(_key_scores, problem, size), _top_k)
