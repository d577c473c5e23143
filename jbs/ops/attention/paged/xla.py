"""The xla backend of paged attention: attention's own online softmax, on tiles that are gathered from the pages."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base.checks import Pair
from jbs.launch.config import power_of_2
from jbs.masks import plan as plans
from jbs.masks.intervals import Interval
from jbs.masks.rule import Rule, Term
from jbs.ops.attention import xla
from jbs.ops.attention.paged.problem import PagedProblem
from jbs.ops.attention.xla_scores import Step
from jbs.sparse import padding
from jbs.sparse.block_csr import count_below, take
from jbs.sparse.layout import grid_of

# A sequence with up to this many new tokens takes tiles of one token, and a longer one takes tiles of `_PREFILL_ROWS`.
_DECODED_TOKENS, _PREFILL_ROWS = 4, 64
_KEYS = 64


def forward(problem: PagedProblem) -> tuple[jax.Array, jax.Array]:
    (tokens, keys), is_bad = problem.shape, problem.is_bad.ravel()
    block_n = power_of_2(keys, 1, _KEYS)
    long_rows = min(tokens, _PREFILL_ROWS)

    def main_loop(update: Callable[[Step, Any], Any], state: Any) -> Any:
        state = _visit_tiles(problem, (1, block_n), (1, _DECODED_TOKENS), update, state)
        if problem.most_tokens > _DECODED_TOKENS:
            state = _visit_tiles(problem, (long_rows, block_n), (_DECODED_TOKENS + 1, tokens), update, state)
        return state

    out, row_max, row_sum = xla.online_softmax(problem, main_loop, problem.value_scale)
    if problem.bounds is not None:
        is_bad = is_bad.repeat(jnp.diff(problem.bounds.ravel()), total_repeat_length=tokens)
    return jnp.where(is_bad[:, None] != 0, jnp.nan, out), row_max + jnp.log(row_sum)


def _tile_rows(problem: PagedProblem, height: int, fewest: int, most: int) -> tuple[jax.Array, jax.Array]:
    """Cuts the segments with `fewest` to `most` tokens into tile rows. Returns their segments and rows, or -1."""
    bounds = jnp.arange(problem.shape[0] + 1, dtype=jnp.int32) if problem.bounds is None else problem.bounds.ravel()
    tokens = jnp.diff(bounds)
    counts = jnp.where((tokens >= fewest) & (tokens <= most), -(-tokens // height), 0)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    numbers = jnp.arange(problem.most_tile_rows(height, 1, fewest, most), dtype=jnp.int32)
    segments = count_below(ends[:-1], numbers + 1)
    starts = (bounds[:-1] - (ends - counts) * height)[segments] + numbers * height
    rows = starts[:, None] + jnp.arange(height, dtype=jnp.int32)
    return segments, jnp.where((rows < bounds[segments + 1, None]) & (numbers < ends[-1])[:, None], rows, -1)


def _visit_tiles(
    problem: PagedProblem, tile: Pair, tokens: Pair, update: Callable[[Step, Any], Any], state: Any
) -> Any:
    """Runs `update` on the tiles of the segments whose numbers of tokens are in that range."""
    (segments, all_rows), (num_pages, page_size) = _tile_rows(problem, tile[0], *tokens), problem.pool

    def by_row(values: jax.Array) -> jax.Array:
        return take(values.ravel(), all_rows.ravel())[:, None]

    terms = tuple(Term(interval=Interval(by_row(x.start), by_row(x.stop), None)) for x in problem.intervals)
    shape, table = (all_rows.size, problem.shape[1]), jax.lax.collapse(problem.page_table, 0, -1)
    visits = plans.build(Rule(shape, terms), tile).visits()
    size = min(xla.tiles_per_step(problem, problem.heads, tile), math.prod(grid_of(shape, tile)))

    def step(chunk: jax.Array, state: Any) -> Any:
        tile_rows, tiles = visits.chunk(chunk, size)
        rows = jnp.where(tile_rows[:, None] >= 0, all_rows[tile_rows], -1)[..., None]
        columns = tiles[:, None, None] * tile[1] + jnp.arange(tile[1], dtype=jnp.int32)
        pages = table[segments[tile_rows, None, None], columns // page_size]
        slots = jnp.where((pages >= 0) & (pages < num_pages), pages * page_size + columns % page_size, -1)
        arrays = rows, columns, problem.rule.visible_at(rows, columns), slots
        return update(Step(*(padding.with_rank(x, problem.q.ndim + 1) for x in arrays)), state)

    return jax.lax.fori_loop(jnp.int32(0), visits.chunks(size), step, state)
