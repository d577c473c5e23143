"""Attention in plain JAX: a loop over chunks of lines, and within it over the steps of their plan.

All batches and heads advance together. An array of a step is `[..., K, G, lines, height, width]`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs import padding
from jbs.backends.problem import Problem, Statistics
from jbs.backends.xla import panels, scores
from jbs.backends.xla.scores import Step
from jbs.checks import Shape
from jbs.layout import grid_of
from jbs.masks import plan as plans
from jbs.masks.rule import positions

_TILE = 128
# About how many scores a step holds, so that they stay in a CPU's cache.
_SCORES = 2**18


class _Walk:
    def __init__(self, problem: Problem, batch: Shape) -> None:
        self.problem = problem
        blocks = [layout.block for layout in problem.layouts]
        self.tile = min([_TILE, *(bm for bm, _ in blocks)]), min([_TILE, *(bn for _, bn in blocks)])
        self.plan = plans.build(problem.rule, self.tile)
        self.extent = min(self.tile[0], problem.shape[0]), min(self.tile[1], problem.shape[1])
        lines = grid_of(problem.shape, self.tile)[0]
        self.chunks = -(-lines // max(_SCORES // math.prod(batch + self.extent), 1))
        self.lines = -(-lines // self.chunks)  # in a chunk

    def fold(self, chunk: jax.Array, update: Callable[[Step, Any], Any], state: Any) -> Any:
        """Updates `state` with each step of a chunk's lines."""
        lines = chunk * self.lines + jnp.arange(self.lines, dtype=jnp.int32)

        def step(number: jax.Array, state: Any) -> Any:
            corners = lines * self.tile[0], self.plan.tiles(lines, number) * self.tile[1]
            arrays = (*positions(*corners, self.extent), self.problem.rule.visible(*corners, self.extent))
            return update(Step(*(padding.with_rank(x, self.problem.q.ndim + 1) for x in arrays)), state)

        longest = jnp.take(self.plan.ends[..., -1, :], lines, axis=-1, mode="clip").max()
        return jax.lax.fori_loop(jnp.int32(0), longest, step, state)


@jax.numpy_rank_promotion("allow")
def attend(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    batch, (length, _) = problem.batch, problem.shape
    walk = _Walk(problem, batch)

    def update(step: Step, state: Any) -> Any:
        mixed, peak, total = state
        parts = scores.parts_of(problem, step)
        tile = scores.masked_scores(problem, step, parts)
        higher = jnp.maximum(peak, tile.max(-1, keepdims=True))
        weights, shrink = _exp_below(tile, higher), _exp_below(peak, higher)
        kept = scores.dropped(problem, step, weights)
        mixed = mixed * shrink + scores.product(problem, kept, scores.if_seen(parts["v"], step, -2))
        return mixed, higher, total * shrink + weights.sum(-1, keepdims=True)

    def chunk_results(chunk: jax.Array) -> Any:
        zeros = jnp.zeros((*batch, walk.lines, walk.extent[0], 1), jnp.float32)
        mixed, peak, total = walk.fold(chunk, update, (zeros.repeat(problem.value_size, -1), zeros - jnp.inf, zeros))
        mixed = jnp.where(total == 0, 0, mixed)
        if problem.sinks is not None:
            sinks = problem.sinks[..., None]
            higher = jnp.maximum(peak, sinks)
            shrink = _exp_below(peak, higher)
            mixed, peak, total = mixed * shrink, higher, total * shrink + _exp_below(sinks, higher)
        out = padding.poison(mixed / jnp.where(total == 0, 1, total), problem.overflow(batch))
        results = out.astype(problem.q.dtype), peak, total
        return [jnp.moveaxis(jax.lax.collapse(x, -3, -1), -2, 0) for x in results]

    stacked = jax.lax.map(chunk_results, jnp.arange(walk.chunks, dtype=jnp.int32))
    out, peak, total = (jax.lax.collapse(x, 0, 2)[:length] for x in stacked)  # [T, ..., K, G, size]
    out = jnp.moveaxis(out, 0, -4).reshape(problem.output.shape)
    return out, jnp.moveaxis(peak, 0, -1), jnp.moveaxis(total, 0, -1)


def _exp_below(values: jax.Array, peak: jax.Array) -> jax.Array:
    """`exp(values - peak)`, and 0 where both are -inf."""
    return jnp.exp(values - jnp.where(peak == -jnp.inf, 0, peak))


@jax.numpy_rank_promotion("allow")
def attention_gradients(
    problem: Problem, g: jax.Array, kept: Statistics, batch: Shape, wanted: dict[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    walk = _Walk(problem, batch)

    def update(step: Step, sums: dict[str, jax.Array]) -> dict[str, jax.Array]:
        cotangent = scores.read(scores.as_indexed(problem, "q", g), scores.index(problem, step, "q", g.shape))
        cotangent, parts = scores.if_seen(cotangent, step, -1), scores.parts_of(problem, step)
        lse, mean, residue = (
            0 if x is None else scores.read(x, scores.entries_of(x.shape, 0, step.rows)) for x in kept
        )
        places = {name: scores.index(problem, step, name, x.shape) for name, x in wanted.items()}

        def tile_scores(varied: dict[str, jax.Array]) -> jax.Array:
            tile = scores.masked_scores(problem, step, parts | varied)
            return jnp.broadcast_to(tile, batch + tile.shape[-3:])

        varied = {name: jnp.broadcast_to(parts[name], scores.read_shape(sums[name], places[name])) for name in sums}
        tile, pullback = jax.vjp(tile_scores, varied)
        weights = jnp.where(step.visible, jnp.exp(tile - lse - residue), 0)
        to_weights = scores.product(problem, cotangent, scores.if_seen(parts["v"], step, -2).mT)
        (gradients,) = pullback(weights * (scores.dropped(problem, step, to_weights) - mean))
        if "v" in wanted:
            gradients["v"] = scores.product(problem, scores.dropped(problem, step, weights).mT, cotangent)
        return {name: scores.add(sums[name], places[name], gradients[name]) for name in sums}

    sums = {name: scores.as_indexed(problem, name, panels.accumulator(x.shape, g)) for name, x in wanted.items()}
    sums = jax.lax.fori_loop(0, walk.chunks, lambda chunk, sums: walk.fold(jnp.int32(chunk), update, sums), sums)
    for name in wanted.keys() & {"q", "k", "v"}:
        flags = problem.overflow(wanted[name].shape[:-4] + sums[name].shape[-3:-1])
        if flags is not None:
            sums[name] = jnp.where(flags[..., None, :, :, None] != 0, jnp.nan, sums[name])
    return {name: sums[name].reshape(x.shape).astype(x.dtype) for name, x in wanted.items()}
