"""The loop of `top_keys`, which turns one chunk of scores at a time into the blocks that its tokens keep."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jbs.ops.attention.selected.problem import Pooling, ScoringProblem
from jbs.sparse import padding

_LARGEST = float(np.finfo(np.float32).max)


def finite(scores: jax.Array) -> jax.Array:
    """Keeps -inf for hidden scores and inf for blocks that are always kept. NaN ranks as infinity does."""
    return jnp.where(scores < _LARGEST, jnp.maximum(scores, -_LARGEST), _LARGEST)


def _block_scores(scores: jax.Array, pooling: Pooling, num_blocks: int) -> jax.Array:
    """Sums the rows' scores into each block's. A row counts once for each stride of keys that it has in the block."""
    per_block, per_row = pooling.block // pooling.stride, pooling.span // pooling.stride
    length = num_blocks * per_block
    edges = [(0, 0)] * (scores.ndim - 1) + [(per_row - 1, length - scores.shape[-1])]
    padded = jnp.pad(scores, edges, constant_values=-jnp.inf)
    if per_block == per_row == 1:
        return padded
    overlaps = np.convolve(np.ones(per_block), np.ones(per_row)).tolist()
    rows = [jax.lax.slice_in_dim(padded, n, n + length - per_block + 1, per_block, -1) for n in range(len(overlaps))]
    total = sum(overlap * jnp.where(row == -jnp.inf, 0, row) for overlap, row in zip(overlaps, rows, strict=True))
    return jnp.where(jnp.stack(rows).max(0) == -jnp.inf, -jnp.inf, finite(jnp.asarray(total)))


def visible_ends(problem: ScoringProblem, tokens: jax.Array, starts: jax.Array, span: int) -> list[jax.Array]:
    """Whether the tokens see the first and the last key of each span, as two arrays of `[..., tokens, spans]`."""
    rows, *ends = (
        padding.with_rank(x, problem.q.ndim + 1)
        for x in (tokens[:, None], starts, jnp.minimum(starts + span, problem.shape[1]) - 1)
    )
    return [problem.rule.visible_at(rows, keys)[..., 0, :, :] for keys in ends]


def best_blocks(
    problem: ScoringProblem,
    size: int,
    scores_from: Callable[[jax.Array], jax.Array],
    top_k: Callable[[jax.Array, int], jax.Array],
) -> jax.Array:
    """The problem's `indices`.

    Args:
        problem: It has at least one key.
        size: The tokens in a chunk. The last chunk overlaps the one before it.
        scores_from: Gives the `[..., K, 1, size, rows of k]` scores of the chunk that starts at a token.
        top_k: Gives the columns of the largest scores that are not -inf, in ascending order and padded with -1.
    """
    (length, keys), block = problem.shape, problem.pooling.block
    blocks = jnp.arange(-(-keys // block), dtype=jnp.int32)

    def step(chunk: jax.Array, indices: jax.Array) -> jax.Array:
        first = jnp.minimum(chunk * size, length - size)
        no_rows = jnp.zeros((*indices.shape[:-2], size, 0), jnp.float32)  # The keys may be fewer than one span.
        scores = _block_scores(scores_from(first) if problem.k.shape[-2] else no_rows, problem.pooling, blocks.size)
        tokens = first + jnp.arange(size, dtype=jnp.int32)
        is_reached = jnp.logical_or(*visible_ends(problem, tokens, blocks * block, block))
        if problem.pooling.span > 1:
            scores = jnp.where(is_reached, jnp.maximum(scores, -_LARGEST), scores)
        if problem.first or problem.local:
            own = (problem.offsets + tokens[:, None]) // block
            is_kept = blocks > own - problem.local
            if problem.first:
                start = jnp.where(is_reached, blocks, own).min(-1, keepdims=True)
                is_kept |= (blocks >= start) & (blocks < start + problem.first)
            scores = jnp.where((blocks <= own) & is_kept, jnp.inf, scores)
        return jax.lax.dynamic_update_slice_in_dim(indices, top_k(scores, problem.count), first, indices.ndim - 2)

    initial = jnp.zeros(problem.indices.shape, jnp.int32)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(-(-length // size)), step, initial)
