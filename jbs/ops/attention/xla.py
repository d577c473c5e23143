"""The xla backend: FlashAttention's online softmax in plain JAX, over a chunk of the plan's tiles at a time.

All batch entries and heads advance together, so the arrays of a step are `[..., K, G, tiles, height, width]`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Pair, Shape
from jbs.expressions import derivatives
from jbs.masks import plan as plans
from jbs.masks.rule import positions
from jbs.ops.attention import xla_scores
from jbs.ops.attention.merge import exp_below
from jbs.ops.attention.problem import Problem, Statistics
from jbs.ops.attention.xla_scores import Step
from jbs.ops.common import panels
from jbs.sparse import padding
from jbs.sparse.layout import grid_of

# About how many scores a step holds, so that they stay in a CPU's cache.
_SCORES_PER_STEP = 2**18


def _tile(problem: Problem, batch: Shape) -> Pair:
    """The tile size. It shrinks as the batch grows, since a step holds a tile of every matrix.

    No tile spans two blocks of a layout, unless they are small.
    """
    side = next((side for side in (128, 64) if math.prod(batch) * side**2 <= 8 * _SCORES_PER_STEP), 32)
    blocks = [layout.tile for layout in problem.layouts]
    return min([side, *(bm for bm, _ in blocks)]), min([side, *(bn for _, bn in blocks)])


def tiles_per_step(problem: Problem, batch: Shape, tile: Pair) -> int:
    per_tile = math.prod(batch) * max(tile[0], problem.head_dim, problem.head_dim_v) * tile[1]
    return max(_SCORES_PER_STEP // per_tile, 1)


def _main_loop(problem: Problem, batch: Shape, update: Callable[[Step, Any], Any], state: Any) -> Any:
    """Runs `state = update(step, state)` on each chunk of the tiles that the mask's plan lists."""
    tile = _tile(problem, batch)
    extent = min(tile[0], problem.shape[0]), min(tile[1], problem.shape[1])
    visits = plans.build(problem.rule, tile).visits()
    size = min(tiles_per_step(problem, batch, extent), math.prod(grid_of(problem.shape, tile)))

    def step(chunk: jax.Array, state: Any) -> Any:
        tile_rows, tiles = visits.chunk(chunk, size)
        corners = tile_rows * tile[0], tiles * tile[1]
        rows, columns = positions(*corners, extent)
        arrays = rows, columns, problem.rule.visible_at(rows, columns), columns
        return update(Step(*(padding.with_rank(x, problem.q.ndim + 1) for x in arrays)), state)

    return jax.lax.fori_loop(jnp.int32(0), visits.chunks(size), step, state)


def forward(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    return online_softmax(problem, functools.partial(_main_loop, problem, problem.batch))


@jax.numpy_rank_promotion("allow")
def online_softmax(
    problem: Problem, main_loop: Callable[[Callable[[Step, Any], Any], Any], Any], value_scale: jax.Array | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The forward pass, over the tiles that `main_loop(update, state)` visits."""
    batch, length = problem.batch, problem.shape[0]

    def update(step: Step, state: Any) -> Any:
        """Several tiles of a step may share their queries. `sums` is `acc`, with `row_sum` as a last column."""
        sums, row_maxes = state
        (q, k, v), queries = _tokens(problem, step), xla_scores.rows_in(batch, step)
        (tile,) = xla_scores.score_outputs(problem, step, xla_scores.product(problem, q, k.mT))
        old_max = xla_scores.read(row_maxes, queries)
        row_maxes = row_maxes.at[queries].max(tile.max(-1, keepdims=True), **xla_scores.DROP_OUTSIDE)
        row_max = xla_scores.read(row_maxes, queries)
        sums = sums.at[queries].set(
            xla_scores.read(sums, queries) * exp_below(old_max, row_max), **xla_scores.DROP_OUTSIDE
        )
        weights = exp_below(tile, row_max)
        acc = xla_scores.weighted_sums(problem, xla_scores.apply_dropout(problem, step, weights), v, tile != -jnp.inf)
        return xla_scores.add(sums, queries, jnp.concatenate([acc, weights.sum(-1, keepdims=True)], axis=-1)), row_maxes

    zeros = panels.accumulator((*batch, length, 1), problem.q)
    sums, row_max = main_loop(update, (zeros.repeat(problem.head_dim_v + 1, -1), zeros - jnp.inf))
    row_sum = sums[..., -1:]
    acc = jnp.where(row_sum == 0, 0, sums[..., :-1] if value_scale is None else sums[..., :-1] * value_scale)
    if problem.sinks is not None:
        new_max = jnp.maximum(row_max, problem.sinks)
        rescale = exp_below(row_max, new_max)
        acc, row_max, row_sum = acc * rescale, new_max, row_sum * rescale + exp_below(problem.sinks, new_max)
    out = padding.poison(acc / jnp.where(row_sum == 0, 1, row_sum), problem.overflow(batch))
    return jnp.moveaxis(out, -2, -4).reshape(problem.output.shape).astype(problem.q.dtype), row_max.mT, row_sum.mT


def _tokens(problem: Problem, step: Step) -> list[jax.Array]:
    q, k = (xla_scores.read_tokens(problem, step, name, getattr(problem, name)) for name in "qk")
    v = k[..., : problem.head_dim_v] if problem.v is None else xla_scores.read_tokens(problem, step, "v", problem.v)
    return [q, k, v]


@jax.numpy_rank_promotion("allow")
def backward(
    problem: Problem, dout: jax.Array, stats: Statistics, batch: Shape, wanted: dict[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    numbers = {name: number for name, number in problem.score_arrays.items() if name in wanted}
    program, factor = derivatives.of_product(problem.score.program) if problem.score else (None, 1.0)

    def update(step: Step, sums: dict[str, jax.Array]) -> dict[str, jax.Array]:
        (q, k, v), cotangent = _tokens(problem, step), xla_scores.read_tokens(problem, step, "q", dout)
        lse, delta, residue = (xla_scores.read(x, xla_scores.entries_of(x.shape, 0, step.rows)) for x in stats[:3])
        products = xla_scores.product(problem, q, k.mT)
        tile, *slope = xla_scores.score_outputs(problem, step, products, program)
        is_seen = tile != -jnp.inf
        weights = jnp.where(is_seen, jnp.exp(tile - lse - residue), 0)
        dweights = xla_scores.apply_dropout(problem, step, xla_scores.product(problem, cotangent, v.mT))

        def times(derivative: Any) -> jax.Array:
            gradient = jnp.where(is_seen, weights * (dweights - delta) * derivative * problem.scale, 0)
            return jnp.broadcast_to(gradient, batch + gradient.shape[-3:])

        dproducts = times(factor * (slope[0] if slope else 1))
        kept = jnp.broadcast_to(xla_scores.apply_dropout(problem, step, weights), dproducts.shape)
        factors = {
            "q": (dproducts, k, is_seen),
            "k": (dproducts.mT, q, is_seen.mT),
            "v": (kept.mT, cotangent, is_seen.mT),
        }
        parts = {
            name: (
                xla_scores.token_index(problem, step, name, wanted[name].shape),
                xla_scores.weighted_sums(problem, *factors[name]),
            )
            for name in factors
            if name in wanted
        }
        if problem.score is not None and numbers:
            of_arrays = derivatives.of_arrays(problem.score.program, tuple(numbers.values()))
            _, *pairs = xla_scores.score_outputs(problem, step, products, of_arrays)
            for (name, number), derivative, place in zip(numbers.items(), pairs[::2], pairs[1::2], strict=True):
                parts[name] = (
                    xla_scores.array_index(problem, step, number, wanted[name].shape, place),
                    times(derivative),
                )
        return {name: xla_scores.add(sums[name], *parts[name]) for name in sums}

    sums = {name: xla_scores.as_indexed(problem, name, panels.accumulator(x.shape, dout)) for name, x in wanted.items()}
    sums = _main_loop(problem, batch, update, sums)
    for name in wanted.keys() & {"q", "k", "v"}:
        flags = problem.overflow(wanted[name].shape[:-4] + sums[name].shape[-3:-1])
        if flags is not None:
            sums[name] = jnp.where(flags[..., None, :, :, None] != 0, jnp.nan, sums[name])
    return {name: sums[name].reshape(x.shape).astype(x.dtype) for name, x in wanted.items()}
