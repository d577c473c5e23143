"""Graph attention: attention under a layout of small blocks, in time and memory that follow the stored entries.

A tile of the tensor cores would hold about one edge of a graph. So this runs SDDMM, softmax and SpMM in turn, which
stores one score for each edge and head, and JAX differentiates those.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.base.sharding import batched
from jbs.core import backends
from jbs.core.operand import Operand
from jbs.core.operation import apply
from jbs.expressions.gather import gather
from jbs.expressions.program import Function, Node, Program, evaluate
from jbs.expressions.tiles import index_of
from jbs.masks.rule import Rule, Term, positions
from jbs.ops.attention.operations import Attention
from jbs.ops.attention.problem import Problem
from jbs.ops.matmul.operations import Matmul
from jbs.ops.rearrange.api import relayout
from jbs.ops.rowwise.operations import RowMax, Softmax, broadcast_to_blocks, row_sums
from jbs.sparse import padding
from jbs.sparse.array import BlockSparse
from jbs.sparse.layout import Layout

# A window of up to this many keys, such as the self-loops of a graph, is listed as edges too.
_WIDEST_BAND = 64


def is_graph(problem: Problem) -> bool:
    """Whether the mask has a layout of small blocks, and no query sees more than such layouts and a narrow band."""
    terms = problem.rule.terms
    has_edges = any(map(_has_edges, terms)) and all(_has_edges(term) or _band(term) is not None for term in terms)
    return has_edges and 0 not in (*problem.shape, *problem.batch)


def _has_edges(term: Term) -> bool:
    return any(layout.has_small_blocks for layout in term.layouts)


def _band(term: Term) -> range | None:
    """The values of `column - row` that a term allows, if they are few and known while tracing."""
    if isinstance(term.low, int) and isinstance(term.high, int) and term.high - term.low < _WIDEST_BAND:
        return range(term.low, term.high + 1)
    return None


def in_tiles(problem: Problem) -> Problem:
    """A problem that is not a graph's, with any bias of small blocks copied to blocks that hold a whole tile."""

    def coarsened(x: Any) -> Any:
        if not (isinstance(x, Operand) and x.pattern.has_small_blocks):
            return x
        return Operand(*relayout(BlockSparse(x.data, x.pattern), x.pattern.with_block(x.pattern.tile)))

    if problem.score is None:
        return problem
    return dataclasses.replace(
        problem, score=Function(problem.score.program, tuple(map(coarsened, problem.score.arrays)))
    )


def attend(problem: Problem, needs_lse: bool) -> tuple[jax.Array, Any]:
    """The output and, if it is needed, the log-sum-exp, in the shapes that `Attention` gives them."""
    backend, edges, (key_heads, group) = backends.choice(), _edges(problem.rule), problem.heads
    q, k, v = _by_head(problem.q, key_heads, group), *(_by_head(x, key_heads, 1) for x in (problem.k, problem.v))
    sddmm = Matmul(backend, jnp.dtype(jnp.float32), problem.precision, interleaved=2)
    scores = apply(sddmm, Operand(q), Operand(k).T, Operand(None, edges))
    if problem.score is not None:
        scores = _on_edges(problem.score, edges, scores)
    scores = jnp.broadcast_to(scores * problem.scale, problem.batch + scores.shape[-3:])

    if problem.sinks is None:
        weights = apply(Softmax(backend, False), Operand(scores, edges))
        lse = _with_lse(Operand(scores, edges), None)[1] if needs_lse else None
    else:
        weights, lse = _with_lse(Operand(scores, edges), problem.sinks)
    if problem.dropout is not None:
        weights = jnp.where(_on_edges(problem.dropout, edges, scores), weights / (1 - problem.dropout_rate), 0)
    spmm = Matmul(backend, v.dtype, problem.precision, interleaved=2)
    out = apply(spmm, Operand(weights.astype(v.dtype), edges), Operand(v), Operand(None))
    return checkpoint_name(jnp.moveaxis(out, -2, -4), Attention.checkpoint_name), lse


def _by_head(x: jax.Array, *heads: int) -> jax.Array:
    """A `Problem`'s q, k or v as `[..., K, G or 1, tokens, head size]`."""
    return jnp.moveaxis(x.reshape((*x.shape[:-4], x.shape[-2], *heads, x.shape[-1] // math.prod(heads))), -4, -2)


def _edges(rule: Rule) -> Layout:
    """The layout of exactly the entries that the rule shows.

    An entry that was stored and then hidden would have a weight of 0, which still passes on the NaN of its key.
    """
    term, *others = rule.terms
    has_conditions = term.excluded or term.predicates or jax.tree.leaves(dataclasses.replace(term, layouts=()))
    if not (others or has_conditions or rule.lost) and len(term.layouts) == 1:
        return term.layouts[0]
    with checks.keeping_concrete(rule):
        return _visible_entries(rule)


@batched(2)
def _visible_entries(rule: Rule) -> Layout:
    """Tests each term's candidates against the rest of that term."""
    batch, found = rule.batch_shape, []
    for term in rule.terms:
        tops, lefts, block, rest = _candidates(term, rule.shape[0])
        count = checks.count("the number of entries that the mask may show", tops.shape[-1] * math.prod(block))
        with jax.numpy_rank_promotion("allow"):
            is_visible = Rule(rule.shape, (rest,)).visible(tops, lefts, block)
            entries = (jnp.where(is_visible, x, -1) for x in positions(tops, lefts, block))
            found.append([jnp.broadcast_to(x, batch + x.shape[-3:]).reshape((*batch, count)) for x in entries])
    rows, columns = (jnp.concatenate(side, -1) for side in zip(*found, strict=True))
    if not checks.is_traced(rule) and not rule.overflow:
        return Layout.from_entries(rows, columns, rule.shape, (1, 1), None)
    edges = Layout.from_entries(rows, columns, rule.shape, (1, 1), min(rows.shape[-1], math.prod(rule.shape)))
    flags = padding.any_flag(batch, rule.overflow)
    return edges if flags is None else edges.flagged(flags)


def _candidates(term: Term, height: int) -> tuple[jax.Array, jax.Array, Pair, Term]:
    """The corners and the shape of some blocks that cover a term, and its conditions that remain to be tested."""
    if not _has_edges(term):
        distances = np.array(_band(term), np.int32)
        rows = jnp.arange(height, dtype=np.int32).repeat(len(distances))
        return rows, rows + jnp.tile(distances, height), (1, 1), term
    own = min(term.layouts, key=lambda layout: layout.capacity * math.prod(layout.block))
    (rows, columns), rest = own.sealed().coordinates, tuple(layout for layout in term.layouts if layout is not own)
    return rows * own.block[0], columns * own.block[1], own.block, dataclasses.replace(term, layouts=rest)


def _on_edges(function: Function, edges: Layout, products: jax.Array) -> jax.Array:
    """A bound function at each stored entry. Every array is read in a way whose gradient sums in a fixed order."""
    loaded, tables = {}, {}
    for node, array in zip(function.program.reads, function.arrays, strict=True):
        if isinstance(array, Operand):
            is_aligned = array.layout == edges
            blocks = array.data if is_aligned else relayout(BlockSparse(array.data, array.pattern), edges).blocks
            loaded[node.value] = padding.clean(blocks, edges)
        elif node.op == "load":
            loaded[node.value] = broadcast_to_blocks(backends.choice(), array.astype(node.dtype), edges)
        else:
            tables[node.value] = array.astype(node.dtype)
    return _evaluated(products, loaded, tables, edges.sealed(), function.program)


@batched(3, 3, 2, 1, gives=3)
def _evaluated(
    products: jax.Array, loaded: dict[int, jax.Array], tables: dict[int, jax.Array], edges: Layout, program: Program
) -> jax.Array:
    rows, columns = padding.positions(edges, products.ndim)

    def leaf(node: Node, *place: jax.Array) -> jax.Array:
        if node.value is None:
            return {"product": products, "row": rows, "column": columns, "distance": rows - columns}[node.op]
        if node.value in loaded:
            return loaded[node.value]
        table = tables[node.value]
        index = index_of(node, table.shape, rows, columns, edges.shape[1], *place)[1]
        index = jnp.broadcast_to(index, np.broadcast_shapes(index.shape, rows.shape, columns.shape))
        values = gather(table[..., 0, :], jnp.clip(jax.lax.collapse(index, -3), 0, table.shape[-1] - 1))
        return padding.clean(values.reshape(values.shape[:-1] + index.shape[-3:]), edges)

    with jax.numpy_rank_promotion("allow"):
        return padding.with_rank(evaluate(program, leaf)[0], products.ndim)


def _with_lse(scores: Operand, sinks: jax.Array | None) -> tuple[Any, Any]:
    """The weights and the `[..., 1, T]` log-sum-exp, with any sinks in the denominator."""
    backend, edges = backends.choice(), scores.pattern
    extra = jnp.float32(-jnp.inf) if sinks is None else padding.with_rank(sinks, scores.data.ndim - 1)
    row_max = apply(RowMax(backend), Operand(jax.lax.stop_gradient(scores.data), edges))
    row_max = jax.lax.stop_gradient(jnp.maximum(row_max, extra))
    shifts = jnp.where(row_max == -jnp.inf, 0, row_max)
    weights = jnp.exp(padding.clean(scores.data, edges) - broadcast_to_blocks(backend, shifts, edges))
    row_sum = row_sums(backend, Operand(weights, edges)) + jnp.exp(extra - shifts)
    divisor = jnp.where(row_sum == 0, 1, row_sum)
    lse = jnp.where(row_sum == 0, -jnp.inf, shifts + jnp.log(divisor))
    return weights * broadcast_to_blocks(backend, 1 / divisor, edges), lse.mT
