"""Attention in plain JAX: a loop over the tiles of a plan, a chunk at a time.

All batches and heads advance together. An array of a step is `[..., K, G, tiles, height, width]`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Pair, Shape
from jbs.masks import plan as plans
from jbs.masks.rule import positions
from jbs.ops.attention import xla_scores
from jbs.ops.attention.problem import Problem, Statistics
from jbs.ops.attention.xla_scores import Step
from jbs.ops.common import panels
from jbs.sparse import padding
from jbs.sparse.layout import grid_of

# About how many scores a step holds, so that they stay in a CPU's cache.
_SCORES = 2**18


def _tile(problem: Problem, batch: Shape) -> Pair:
    """Smaller for a large batch, since a step holds a tile of every matrix. No tile spans two blocks."""
    side = next((side for side in (128, 64) if math.prod(batch) * side**2 <= 8 * _SCORES), 32)
    blocks = [layout.block for layout in problem.layouts]
    return min([side, *(bm for bm, _ in blocks)]), min([side, *(bn for _, bn in blocks)])


def _fold(problem: Problem, batch: Shape, update: Callable[[Step, Any], Any], state: Any) -> Any:
    """Updates `state` with each chunk of the tiles that the mask reaches."""
    tile = _tile(problem, batch)
    extent = min(tile[0], problem.shape[0]), min(tile[1], problem.shape[1])
    visits = plans.build(problem.rule, tile).visits()
    per_tile = math.prod(batch) * max(extent[0], problem.size) * extent[1]
    size = min(max(_SCORES // per_tile, 1), math.prod(grid_of(problem.shape, tile)))

    def step(number: jax.Array, state: Any) -> Any:
        lines, tiles = visits.chunk(number, size)
        corners = lines * tile[0], tiles * tile[1]
        arrays = (*positions(*corners, extent), problem.rule.visible(*corners, extent))
        return update(Step(*(padding.with_rank(x, problem.q.ndim + 1) for x in arrays)), state)

    return jax.lax.fori_loop(jnp.int32(0), visits.chunks(size), step, state)


@jax.numpy_rank_promotion("allow")
def forward(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    batch, length = problem.batch, problem.shape[0]

    def update(step: Step, state: Any) -> Any:
        """Several tiles of a step may share their queries. `sums` holds the weighted values, then the weights."""
        sums, peaks = state
        parts, queries = xla_scores.parts_of(problem, step), xla_scores.rows_in(batch, step)
        tile, before = xla_scores.masked_scores(problem, step, parts), xla_scores.read(peaks, queries)
        peaks = peaks.at[queries].max(tile.max(-1, keepdims=True), **xla_scores.INSIDE)
        peak = xla_scores.read(peaks, queries)
        sums = sums.at[queries].set(xla_scores.read(sums, queries) * _exp_below(before, peak), **xla_scores.INSIDE)
        weights = _exp_below(tile, peak)
        mixed = xla_scores.weighted_sums(problem, xla_scores.dropped(problem, step, weights), parts["v"], step.visible)
        return xla_scores.add(sums, queries, jnp.concatenate([mixed, weights.sum(-1, keepdims=True)], axis=-1)), peaks

    zeros = panels.accumulator((*batch, length, 1), problem.q)
    sums, peak = _fold(problem, batch, update, (zeros.repeat(problem.value_size + 1, -1), zeros - jnp.inf))
    total = sums[..., -1:]
    mixed = jnp.where(total == 0, 0, sums[..., :-1])
    if problem.sinks is not None:
        higher = jnp.maximum(peak, problem.sinks)
        shrink = _exp_below(peak, higher)
        mixed, peak, total = mixed * shrink, higher, total * shrink + _exp_below(problem.sinks, higher)
    out = padding.poison(mixed / jnp.where(total == 0, 1, total), problem.overflow(batch))
    return jnp.moveaxis(out, -2, -4).reshape(problem.output.shape).astype(problem.q.dtype), peak.mT, total.mT


def _exp_below(values: jax.Array, peak: jax.Array) -> jax.Array:
    """`exp(values - peak)`, and 0 where both are -inf."""
    return jnp.exp(values - jnp.where(peak == -jnp.inf, 0, peak))


@jax.numpy_rank_promotion("allow")
def backward(
    problem: Problem, g: jax.Array, kept: Statistics, batch: Shape, wanted: dict[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    def update(step: Step, sums: dict[str, jax.Array]) -> dict[str, jax.Array]:
        cotangent = xla_scores.read(
            xla_scores.as_indexed(problem, "q", g), xla_scores.index(problem, step, "q", g.shape)
        )
        parts = xla_scores.parts_of(problem, step)
        lse, mean, residue = (xla_scores.read(x, xla_scores.entries_of(x.shape, 0, step.rows)) for x in kept[:3])
        places = {name: xla_scores.index(problem, step, name, x.shape) for name, x in wanted.items()}

        def tile_scores(varied: dict[str, jax.Array]) -> jax.Array:
            tile = xla_scores.masked_scores(problem, step, parts | varied)
            return jnp.broadcast_to(tile, batch + tile.shape[-3:])

        varied = {name: jnp.broadcast_to(parts[name], xla_scores.read_shape(sums[name], places[name])) for name in sums}
        tile, pullback = jax.vjp(tile_scores, varied)
        weights = jnp.where(step.visible, jnp.exp(tile - lse - residue), 0)
        to_weights = xla_scores.product(problem, cotangent, parts["v"].mT)
        (gradients,) = pullback(weights * (xla_scores.dropped(problem, step, to_weights) - mean))
        if "v" in wanted:
            kept_weights = xla_scores.dropped(problem, step, weights).mT
            gradients["v"] = xla_scores.weighted_sums(problem, kept_weights, cotangent, step.visible.mT)
        return {name: xla_scores.add(sums[name], places[name], gradients[name]) for name in sums}

    sums = {name: xla_scores.as_indexed(problem, name, panels.accumulator(x.shape, g)) for name, x in wanted.items()}
    sums = _fold(problem, batch, update, sums)
    for name in wanted.keys() & {"q", "k", "v"}:
        flags = problem.overflow(wanted[name].shape[:-4] + sums[name].shape[-3:-1])
        if flags is not None:
            sums[name] = jnp.where(flags[..., None, :, :, None] != 0, jnp.nan, sums[name])
    return {name: sums[name].reshape(x.shape).astype(x.dtype) for name, x in wanted.items()}
