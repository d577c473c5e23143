"""`jbs.paged_attention` and `jbs.append_to_pages`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jbs import masks
from jbs.base import checks, sharding, staging
from jbs.core import backends
from jbs.core.operation import apply
from jbs.core.precision import resolve_precision
from jbs.expressions.binding import Coordinates
from jbs.masks.intervals import Interval
from jbs.masks.mask import Mask
from jbs.ops.attention.paged.arguments import PagedArguments, checked_mask, checked_pages, checked_scale
from jbs.ops.attention.paged.operation import PagedAttention
from jbs.ops.attention.paged.problem import FLOAT8, PagedProblem
from jbs.ops.attention.paged.sequences import (
    Pool,
    checked_destinations,
    checked_sequences,
    checked_table,
    with_pages_checked,
)
from jbs.ops.attention.problem import Structure, fold_heads
from jbs.ops.attention.scores import ScoreTerms, score_function, traced_score_mod


def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike | None,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    q_starts: ArrayLike | None = None,
    *,
    mask: Mask | None = None,
    is_causal: bool = True,
    scale: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: Callable[..., Any] | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    value_size: int | None = None,
    precision: Any = None,
    return_lse: bool = False,
) -> Any:
    """Attention of many sequences' newest tokens to their keys and values, which lie in pages. It has no gradient.

    One call serves any mix of prefill and decoding, and new tables and lengths do not recompile. A wrong entry of
    `page_table`, `kv_lengths` or `q_starts` raises an error if it is concrete. If it is traced, its sequence gives NaN.

    Args:
        q: `[tokens, N, H]`, the new tokens of all the sequences, one sequence after another.
        k_pages: The pool of keys, `[pages, page size, K, H]`, where `K` divides `N` and the page size is a power of
            two. It has the dtype of `q`, or is `float8_e4m3fn` or `float8_e5m2`.
        v_pages: `[pages, page size, K, Hv]`, or None if the values are the keys' first `value_size` channels.
        page_table: `[sequences, most pages]`, each sequence's pages in order. Sequences may share pages. Entries and
            slots that are past a sequence's end, or before its window, may hold anything.
        kv_lengths: `[sequences]`, the tokens of each sequence, of which its rows of `q` are the last.
        q_starts: `[sequences + 1]`, from 0. Sequence `s` owns the rows from `q_starts[s]` up to `q_starts[s + 1]`. Any
            rows after those are padding, and give 0. None gives each sequence one row, which is 0 if its length is 0.
        mask: A mask by position, made of `window`, `prefix`, `ranges` and `from_mod`. A window's side and a prefix
            may be `[sequences]`, and ranges are `[tokens]`.
        is_causal: ANDs `masks.causal()` into the mask.
        scale: As in `attention`.
        softcap: As in `attention`.
        sinks: `[N]`, as in `attention`.
        alibi_slopes: `[N]`, as in `attention`.
        score_mod: As in `attention`. Here and in `from_mod`, `b` is the sequence.
        k_scale: A positive scalar or `[K]`. The keys are `k_pages * k_scale`.
        v_scale: The same for the values. With `v_pages=None`, it defaults to `k_scale`.
        value_size: `Hv`, if `v_pages` is None.
        precision: For float32, as in `jnp.matmul`.
        return_lse: Also returns the float32 `[tokens, N]` log-sum-exp, which is -inf for padding.

    Returns:
        `[tokens, N, Hv]` in the dtype of `q`, or that and the log-sum-exp.

    Example:
        >>> pages = jnp.arange(6.0).reshape(3, 2, 1, 1)
        >>> jbs.paged_attention(jnp.zeros((2, 1, 1)), pages, pages, [[2, 0], [1, -1]], [3, 2]).ravel()
        Array([3. , 2.5], dtype=float32)
    """
    checked = PagedArguments(q, k_pages, v_pages, value_size, resolve_precision(precision))
    (tokens, heads, _), pool, mask = checked.q.shape, checked.pool, checked_mask(mask)
    table = checked_table(page_table, pool)
    sequences, count = checked_sequences(tokens, table, pool, kv_lengths, q_starts), table.shape[0]
    with staging.beside(sequences, mask):
        at = Coordinates(
            (tokens, max(table.shape[1], 1) * pool.page_size),
            q_positions=sequences.positions[:, None],
            heads=heads,
            sequences=jnp.minimum(sequences.segments, count - 1)[:, None],
            num_sequences=count,
        )
        cached = masks.ranges(0, sequences.lengths)
        rule = checked.rule(cached if mask is None or not count else mask & cached, is_causal, at)
    sequences = with_pages_checked(sequences, [term.interval for term in rule.terms if term.interval], table, pool)

    scale, k_factor = checked.scale(scale), checked.pool_scale("k_scale", k_scale)
    with jax.numpy_rank_promotion("allow"):
        scale = scale if k_factor is None else scale * k_factor
    is_empty = 0 in (tokens, heads, count)
    modifier = None if score_mod is None or is_empty else traced_score_mod(score_mod)
    slopes = checked.per_head("alibi_slopes", alibi_slopes)
    factor, score = score_function(ScoreTerms(scale, checked.softcap(softcap), None, slopes, (), modifier), at)
    problem = PagedProblem(
        q=checked.q,
        k=checked.k,
        v=None if v_pages is None else checked.v,
        rule=rule,
        score=checked.function(score),
        sinks=checked.sinks(sinks),
        scale=factor,
        heads=checked.heads,
        precision=checked.precision,
        page_table=table if table.size else jnp.full((max(count, 1), 1), -1, jnp.int32),
        bounds=None if sequences.bounds is None else sequences.bounds[None],
        is_bad=sequences.is_bad.astype(jnp.int32)[None],
        value_scale=checked.value_scale("v_scale", k_scale if v_pages is None and v_scale is None else v_scale),
        pool=pool,
        value_size=checked.value_size,
    )
    out, lse = _attend(problem, backends.choice())
    if not return_lse:
        return out
    lse = jnp.where((sequences.lengths == 0)[:, None], -jnp.inf, lse)
    return out, jnp.where(sequences.is_bad[sequences.segments][:, None], jnp.nan, lse)


@functools.partial(jax.jit, static_argnums=1)
def _attend(problem: PagedProblem, backend: backends.Choice) -> tuple[jax.Array, jax.Array]:
    """Takes `q` and the pools in their own shapes. Outside `jit`, reshaping a pool would copy it."""
    (tokens, heads, _), values = problem.q.shape, None if problem.v is None else _slots(problem.v)
    structure, operands = Structure.of(
        dataclasses.replace(problem, q=fold_heads(problem.q), k=_slots(problem.k), v=values)
    )
    out, lse = apply(PagedAttention(backend, structure), *operands)
    return out.reshape(tokens, heads, problem.value_size), lse.reshape(heads, tokens).T


def _slots(pages: jax.Array) -> jax.Array:
    """A pool as a `Problem`'s keys or values. An empty one gets a page, since a kernel cannot take an empty array."""
    return fold_heads(jax.lax.collapse(pages if len(pages) else jnp.pad(pages, [(0, 1), *[(0, 0)] * 3]), 0, 2))


def append_to_pages(
    pages: ArrayLike,
    new: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    q_starts: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """Writes the sequences' new keys, or their new values, into their pages. Under `jit`, donate `pages`.

    It takes the same tables as `paged_attention`, and writes no padding row. A wrong entry of them raises an error if
    it is concrete. If it is traced, nothing of its sequence is written.

    Args:
        pages: The pool, `[pages, page size, K, H]`.
        new: `[tokens, K, H]`, in the dtype of `pages` unless that is float8.
        page_table: As in `paged_attention`. No two new tokens may share a slot. If traced tables make them do so,
            that slot gets NaN.
        kv_lengths: As in `paged_attention`, so they already count the new tokens.
        q_starts: As in `paged_attention`.
        scale: A positive scalar or `[K]`. The pages get `new / scale`. In float8, a finite value that is too large
            becomes the largest one.

    Returns:
        The pool with the new tokens.

    Example:
        >>> jbs.append_to_pages(jnp.zeros((3, 2, 1, 1)), jnp.ones((2, 1, 1)), [[2, 0]], [3], [0, 2]).ravel()
        Array([1., 0., 0., 0., 0., 1.], dtype=float32)
    """
    new = checks.dense_array("new", new)
    pages = checked_pages("pages", pages, "new", new)
    if new.shape[1:] != pages.shape[2:]:
        raise ValueError(f"new must have the heads and the head size of pages {pages.shape}, got shape {new.shape}")
    pool, factor = Pool(*pages.shape[:2]), checked_scale("scale", scale, new.shape[1])
    table = checked_table(page_table, pool)
    sequences = checked_sequences(len(new), table, pool, kv_lengths, q_starts)
    with staging.beside(sequences):
        written = Interval(sequences.positions, jnp.minimum(sequences.positions + 1, sequences.lengths), None)
    sequences = with_pages_checked(sequences, [written], table, pool)
    if 0 in (table.size, pages.size):
        return pages

    if factor is not None:
        new = new.astype(jnp.float32) / factor.reshape(1, -1, 1)
    if pages.dtype in FLOAT8:
        largest = float(jnp.finfo(pages.dtype).max)
        new = jnp.where(jnp.isfinite(new), jnp.clip(new, -largest, largest), new)
    to = checked_destinations(sequences, table, pool)
    new = jnp.where(to.is_shared[:, None, None], jnp.nan, new)
    mesh = sharding.explicit_mesh(pages, new)
    sharded = None if mesh is None else jax.NamedSharding(mesh, jax.P(*sharding.spec_of(pages)))
    return pages.at[to.pages, to.slots].set(new.astype(pages.dtype), mode="drop", out_sharding=sharded)
