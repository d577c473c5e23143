"""Plan: the tiles that each line of tiles must visit under a rule, and which of them need masking.

A line's tiles are a few spans, so a plan takes no room for the tiles of a causal mask or a document.
Only the tiles of layouts, bitmaps and flagged columns are listed one by one. A plan may name a tile
that turns out to be empty, but names none twice. It is built in NumPy if the rule holds no array.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbs.base import checks
from jbs.base.checks import Pair
from jbs.masks.bitmaps import CELL, EMPTY, FULL, Bitmap
from jbs.masks.reach import Reach, in_groups, reach_of
from jbs.masks.rule import Rule, Term
from jbs.sparse import block_csr
from jbs.sparse.block_csr import IndexArray, take
from jbs.sparse.layout import Layout, grid_of

type Spans = tuple[IndexArray, IndexArray]  # `[..., spans, lines]`: the first places, and the counts


class Plan(NamedTuple):
    """A line's steps are numbered through its spans. Those of tiles that need masking come first."""

    ends: IndexArray  # [..., spans, lines]: the step after each span's last
    shifts: IndexArray  # [..., spans, lines]: what turns a step of the span into a place
    masked: int  # how many of the spans need masking
    order: IndexArray | None  # [..., places]: the tile at each place. Without it, a place is a tile.

    def visits(self, spans: slice = slice(None)) -> "Visits":
        """The tiles of some of the spans, of which there must be one."""
        counts = jnp.diff(self.ends, axis=-2, prepend=0)
        counts, lasts = (jax.lax.collapse(x[..., spans, :], -2) for x in (counts, jnp.add(self.ends, self.shifts)))
        ends = jnp.cumsum(counts, axis=-1, dtype=jnp.int32)
        return Visits(ends, lasts - ends, self.ends.shape[-1], self.order)


class Visits(NamedTuple):
    """The tiles of all the lines in one list, so that a long line holds up no other."""

    ends: jax.Array  # [..., spans * lines]
    shifts: jax.Array
    lines: int
    order: IndexArray | None

    def chunks(self, size: int) -> jax.Array:
        """How many chunks of that size the longest list takes."""
        return -(-self.ends.max() // size)

    def chunk(self, number: jax.Array, size: int) -> tuple[IndexArray, IndexArray]:
        """`[..., size]` lines and tiles, both -1 past the end of a list."""
        items = number * size + block_csr.arange_like(self.ends, size)
        spans = block_csr.count_below(self.ends, items + 1)
        is_listed = spans < self.ends.shape[-1]
        places = jnp.where(is_listed, items + take(self.shifts, spans), -1)
        return jnp.where(is_listed, spans % self.lines, -1), places if self.order is None else take(self.order, places)


def build(rule: Rule, tile: Pair, transposed: bool = False) -> Plan:
    """The plan of a rule that is not empty, or of its transpose, for tiles of 16 x 16 or more."""
    shape = rule.shape[::-1] if transposed else rule.shape
    terms = [_transposed(term) if transposed else term for term in rule.terms]
    xp = jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(rule.terms)) else np
    grid = grid_of(shape, tile)
    with jax.numpy_rank_promotion("allow"):
        reaches = [reach_of(xp, term, shape, tile) for term in terms]
        plain = [reach for term, reach in zip(terms, reaches, strict=True) if not (term.layouts or term.bitmaps)]
        tabled = [(term, reach) for term, reach in zip(terms, reaches, strict=True) if term.layouts or term.bitmaps]
        flagged = _any(reach.flagged for reach in plain if reach.flagged is not None)
        partial, full, lists = _ranges(xp, plain, flagged, grid[1])
        if tabled:
            order, starts = _listed(xp, tabled, plain, flagged, grid, tile)
            first, counts = starts[..., :-1] + grid[1] * len(lists), xp.diff(starts)
            full.append((first[..., None, 1::2], counts[..., None, 1::2]))
            if not _is_whole_blocks(terms, shape, tile):
                partial.append((first[..., None, ::2], counts[..., None, ::2]))
            lists.append(order)
    masked = sum(counts.shape[-2] for _, counts in partial)
    firsts, counts = xp.split(_joined(xp, [x for side in zip(*partial, *full, strict=True) for x in side], 2), 2, -2)
    if xp is np:
        is_used = counts.any((*range(counts.ndim - 2), -1))
        is_used[-1] |= not is_used.any()
        firsts, counts, masked = firsts[..., is_used, :], counts[..., is_used, :], int(is_used[:masked].sum())
    ends = xp.cumsum(counts, axis=-2, dtype=np.int32)
    order = _joined(xp, lists).astype(np.int32) if tabled or flagged is not False else None
    return Plan(ends, (firsts - ends + counts).astype(np.int32), masked, order)


def _joined(xp: Any, parts: list[IndexArray], axes: int = 1) -> IndexArray:
    """Concatenates along the first of the last `axes`, and broadcasts the batch axes before it."""
    batch = np.broadcast_shapes(*(part.shape[:-axes] for part in parts))
    return xp.concatenate([xp.broadcast_to(part, batch + part.shape[-axes:]) for part in parts], axis=-axes)


def _any(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, conditions, False)


def _within(tiles: IndexArray, limits: Iterable[IndexArray]) -> IndexArray:
    begin, end = limits
    return (begin <= tiles) & (tiles < end)


def _is_whole_blocks(terms: list[Term], shape: Pair, tile: Pair) -> bool:
    """Whether the terms are layouts alone, with no tile across the edge of a block or of the matrix."""
    if shape[1] % tile[1] or any(jax.tree.leaves(dataclasses.replace(term, layouts=())) for term in terms):
        return False
    return all(_holds_tiles(layout, tile) for term in terms for layout in term.layouts)


def _holds_tiles(layout: Layout, tile: Pair) -> bool:
    return layout.block[0] >= tile[0] and layout.block[1] >= tile[1]


def _transposed(term: Term) -> Term:
    """Enough of the term's transpose for a plan, which does not read a bitmap's words."""
    return Term(
        low=None if term.high is None else -term.high,
        high=None if term.low is None else -term.low,
        rows=term.columns,
        columns=term.rows,
        row_flags=None if term.column_flags is None else term.column_flags.mT,
        column_flags=None if term.row_flags is None else term.row_flags.mT,
        ids=tuple((columns.mT, rows.mT) for rows, columns in term.ids),
        layouts=tuple(layout.T for layout in term.layouts),
        bitmaps=tuple(Bitmap(bitmap.slots.mT, bitmap.words) for bitmap in term.bitmaps),
    )


def _ranges(
    xp: Any, reaches: list[Reach], flagged: Any, width: int
) -> tuple[list[Spans], list[Spans], list[IndexArray]]:
    """The partial and the full spans of the terms that have no table, and the lists that their places are in."""
    if not reaches:
        return [], [], []
    edges = _joined(xp, [edge[..., None, :] for x in reaches for edge in (x.some[0], *x.whole, x.some[1])], 2)
    edges = xp.sort(edges, axis=-2) if len(reaches) > 1 else edges
    begin, end = edges[..., :-1, :], edges[..., 1:, :]

    def is_in(ranges: Iterable[tuple[IndexArray, IndexArray]]) -> Any:
        return _any(_within(begin, (limit[..., None, :] for limit in limits)) for limits in ranges)

    is_full, is_plain = is_in(x.whole for x in reaches), is_in(x.some for x in reaches if x.flagged is None)
    first, count, lists = begin, xp.where(is_plain, end - begin, 0), [xp.arange(width, dtype=np.int32)]
    if flagged is not False:
        lists.append(block_csr.argsort(~flagged))
        before = xp.cumulative_sum(flagged.astype(np.int32), axis=-1, dtype=np.int32, include_initial=True)
        before = take(before[..., None, :], edges)
        is_sparse = is_in(x.some for x in reaches) & xp.logical_not(is_plain)
        first = xp.where(is_sparse, width + before[..., :-1, :], first)
        count = xp.where(is_sparse, xp.diff(before, axis=-2), count)
    partial, full = (first, xp.where(is_full, 0, count)), (begin, xp.where(is_full, end - begin, 0))
    if len(reaches) == 1:  # Its full span lies between its two partial ones.
        partial, full = (first[..., ::2, :], partial[1][..., ::2, :]), (begin[..., 1:2, :], full[1][..., 1:2, :])
    return [partial], [full], lists


def _listed(
    xp: Any, tabled: list[tuple[Term, Reach]], plain: list[Reach], flagged: Any, grid: Pair, tile: Pair
) -> tuple[IndexArray, IndexArray]:
    """The tiles that only terms with tables reach, and where each line's partial and then full ones start."""
    keys, listed = [], []
    for number, (term, _) in enumerate(tabled):
        rows, columns, leader = _candidates(xp, term, grid, tile)
        verdicts = [_verdict(xp, *other, rows, columns, tile, leader) for other in tabled]
        taken = [some for some, _ in verdicts[:number]]
        for reach in plain:
            is_visited = True if reach.flagged is None else take(flagged.astype(np.int32), columns) > 0
            taken.append(is_visited & _within(columns, (take(limit, rows) for limit in reach.some)))
        is_kept = verdicts[number][0] & xp.logical_not(_any(taken))
        key = xp.where(is_kept, 2 * rows + _any(whole for _, whole in verdicts).astype(np.int32), 2 * grid[0])
        keys.append(key)
        listed.append(columns)
    # A filler keeps the list from being empty.
    key = _joined(xp, [*keys, np.array([2 * grid[0]], np.int32)])
    tiles = _joined(xp, [*listed, np.zeros(1, np.int32)])
    order = block_csr.argsort(key)
    starts = block_csr.count_below(take(key, order), xp.arange(2 * grid[0] + 1, dtype=np.int32))
    return xp.clip(take(tiles, order), 0, grid[1] - 1), starts


def _on_tiles(layout: Layout, tile: Pair) -> Layout:
    """The layout with its blocks merged until each holds whole tiles."""
    if _holds_tiles(layout, tile):
        return layout
    block = max(layout.block[0], tile[0]), max(layout.block[1], tile[1])
    rows, columns = map(operator.floordiv, layout.coordinates, grid_of(block, layout.block))
    return Layout.from_entries(rows, columns, layout.shape, block, None if layout.is_static else layout.capacity)


def _candidates(xp: Any, term: Term, grid: Pair, tile: Pair) -> tuple[IndexArray, IndexArray, Layout | None]:
    """The lines and tiles in the term's smallest layout, and that layout; or, if it has none, the whole grid."""
    if not term.layouts:
        rows, columns = xp.divmod(xp.arange(math.prod(grid), dtype=np.int32), grid[1])
        return rows, columns, None
    leader = min(term.layouts, key=lambda layout: layout.capacity * math.prod(layout.block))
    layout = _on_tiles(leader, tile)
    down, across = grid_of(layout.block, tile)
    size = checks.count("the number of tiles in a mask's layout", layout.capacity * down * across)
    rows, columns = (
        (xp.asarray(index)[..., None] * factor + within).reshape((*layout.batch_shape, size))
        for index, factor, within in zip(
            layout.coordinates, (down, across), np.divmod(np.arange(down * across, dtype=np.int32), across), strict=True
        )
    )
    return rows, columns, leader


def _verdict(
    xp: Any, term: Term, reach: Reach, rows: IndexArray, columns: IndexArray, tile: Pair, leader: Layout | None
) -> tuple[IndexArray, IndexArray]:
    """Whether a term may hold somewhere in each of some tiles of `leader`, and whether it surely holds everywhere."""
    some, whole = (_within(columns, (take(limit, rows) for limit in limits)) for limits in (reach.some, reach.whole))
    if reach.flagged is not None:
        some = some & (take(reach.flagged.astype(np.int32), columns) > 0)
    for layout in term.layouts:
        whole = whole & _holds_tiles(layout, tile)
        if layout is not leader:
            coarse = _on_tiles(layout, tile)
            down, across = grid_of(coarse.block, tile)
            some = some & (block_csr.find(coarse.tables, rows // down, columns // across) >= 0)
    for bitmap in term.bitmaps:
        cells = in_groups(in_groups(bitmap.slots, tile[1] // CELL), tile[0] // CELL, -3)
        least, most = (
            take(jax.lax.collapse(reduce(cells, axis=(-3, -1)), -2), rows * cells.shape[-2] + columns)
            for reduce in (jnp.min, jnp.max)
        )
        some, whole = some & (most > EMPTY), whole & (least == FULL) & (most == FULL)
    return some, xp.asarray(some & whole)
