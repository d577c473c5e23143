"""Tells whether a mask is a graph, and lists its edges. A tile of the tensor cores would hold about one of them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.base.sharding import batched
from jbs.core.operand import Operand
from jbs.expressions.program import ELEMENTARY, READS, Function, Node
from jbs.masks.rule import Rule, Term, positions
from jbs.ops.attention.problem import Problem
from jbs.ops.rearrange.api import relayout
from jbs.sparse import padding
from jbs.sparse.array import BlockSparse
from jbs.sparse.layout import Layout

# A window of up to this many keys, such as the self-loops of a graph, is listed as edges too.
_WIDEST_BAND = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StaticGraph(Problem):
    """A problem on one static layout, whose backward pass need not invert the order of its columns."""

    column_positions: Any  # int32 [..., 1, capacity]: see `Layout.column_positions`


def is_graph(problem: Problem) -> bool:
    """Whether the mask has a layout of small blocks, and no query sees more than such layouts and a narrow band."""
    terms = problem.rule.terms
    has_edges = any(map(_has_edges, terms)) and all(_has_edges(term) or _band(term) is not None for term in terms)
    return has_edges and 0 not in (*problem.shape, *problem.batch)


def may_hide_edges(problem: Problem) -> bool:
    """Whether the score function can turn a finite `q . k` into -inf, which hides that edge."""

    def may_be_infinite(node: Node) -> bool:
        if node.op == "constant":
            return not np.isfinite(node.constant)
        return node.is_float and node.op in (*READS, *ELEMENTARY, "bitcast") and node.op != "tanh"

    return problem.score is not None and any(map(may_be_infinite, problem.score.program.nodes))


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


def on_edges(problem: Problem) -> Problem:
    """The same problem, with a mask that is just one layout."""
    return dataclasses.replace(problem, rule=Rule(problem.shape, (Term(layouts=(_edges(problem.rule),)),)))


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
