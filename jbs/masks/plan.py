"""`Plan`: the block-sparse schedule of a mask, which says which tiles each tile row visits and which need masking.

A tile row's tiles are stored as a few spans, so the plan of a causal or document mask needs no entry for each tile.
Only the tiles of layouts, bitmaps and flagged columns are listed one by one. A plan may include a tile that turns out
to be empty, but never includes one twice. It is built in NumPy if the rule holds no JAX array.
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

type Spans = tuple[IndexArray, IndexArray]  # `[..., spans, tile rows]`: the first positions, and the counts


class Plan(NamedTuple):
    """The steps of a tile row are numbered consecutively through its spans, and the masked spans come first.

    Step `s` belongs to the first span whose end is above `s`. Its position is `s` plus that span's shift, and its tile
    is `tile_list[position]`, or the position itself if there is no list.
    """

    ends: IndexArray  # [..., spans, tile rows]: the step after each span's last
    shifts: IndexArray  # [..., spans, tile rows]
    masked: int  # how many of the spans need masking
    tile_list: IndexArray | None  # [..., positions]

    def visits(self, spans: slice = slice(None)) -> "Visits":
        """Flattens the tiles of the chosen spans into one list. The slice must select at least one span."""
        counts = jnp.diff(self.ends, axis=-2, prepend=0)
        counts, lasts = (jax.lax.collapse(x[..., spans, :], -2) for x in (counts, jnp.add(self.ends, self.shifts)))
        ends = jnp.cumsum(counts, axis=-1, dtype=jnp.int32)
        return Visits(ends, lasts - ends, self.ends.shape[-1], self.tile_list)


class Visits(NamedTuple):
    """The tiles of all tile rows in one list, so that equal chunks of it balance the work of long and short rows."""

    ends: jax.Array  # [..., spans * tile rows]
    shifts: jax.Array
    tile_rows: int
    tile_list: IndexArray | None

    def chunks(self, size: int) -> jax.Array:
        """How many chunks of that size the longest list takes."""
        return -(-self.ends.max() // size)

    def chunk(self, index: jax.Array, size: int) -> tuple[IndexArray, IndexArray]:
        """The tile row and the tile of each entry of a chunk, as `[..., size]`. Both are -1 past the end of a list."""
        items = index * size + block_csr.arange_like(self.ends, size)
        spans = block_csr.count_below(self.ends, items + 1)
        is_listed = spans < self.ends.shape[-1]
        positions = jnp.where(is_listed, items + take(self.shifts, spans), -1)
        return (
            jnp.where(is_listed, spans % self.tile_rows, -1),
            positions if self.tile_list is None else take(self.tile_list, positions),
        )


def build(rule: Rule, tile: Pair, transposed: bool = False) -> Plan:
    """Builds the plan of a rule, or of its transpose. The rule must not be empty, and tiles are 16 x 16 or more."""
    shape = rule.shape[::-1] if transposed else rule.shape
    terms = [transposed_term(term) if transposed else term for term in rule.terms]
    xp = jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(rule.terms)) else np
    grid = grid_of(shape, tile)
    with jax.numpy_rank_promotion("allow"):
        reaches = [reach_of(xp, term, shape, tile) for term in terms]
        unlisted = [reach for term, reach in zip(terms, reaches, strict=True) if not (term.layouts or term.bitmaps)]
        listed_terms = [
            (term, reach) for term, reach in zip(terms, reaches, strict=True) if term.layouts or term.bitmaps
        ]
        flagged = _any(reach.flagged for reach in unlisted if reach.flagged is not None)
        partial, full, lists = _range_spans(xp, unlisted, flagged, grid[1])
        if listed_terms:
            tile_list, starts = _listed_tiles(xp, listed_terms, unlisted, flagged, grid, tile)
            first, counts = starts[..., :-1] + grid[1] * len(lists), xp.diff(starts)
            full.append((first[..., None, 1::2], counts[..., None, 1::2]))
            if not _is_whole_blocks(terms, shape, tile):
                partial.append((first[..., None, ::2], counts[..., None, ::2]))
            lists.append(tile_list)
    masked = sum(counts.shape[-2] for _, counts in partial)
    firsts, counts = xp.split(
        _concatenate(xp, [x for side in zip(*partial, *full, strict=True) for x in side], 2), 2, -2
    )
    if xp is np:
        is_used = counts.any((*range(counts.ndim - 2), -1))
        is_used[-1] |= not is_used.any()
        firsts, counts, masked = firsts[..., is_used, :], counts[..., is_used, :], int(is_used[:masked].sum())
    ends = xp.cumsum(counts, axis=-2, dtype=np.int32)
    tile_list = _concatenate(xp, lists).astype(np.int32) if listed_terms or flagged is not False else None
    return Plan(ends, (firsts - ends + counts).astype(np.int32), masked, tile_list)


def _concatenate(xp: Any, parts: list[IndexArray], axes: int = 1) -> IndexArray:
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


def transposed_term(term: Term) -> Term:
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


def _range_spans(
    xp: Any, reaches: list[Reach], flagged: Any, width: int
) -> tuple[list[Spans], list[Spans], list[IndexArray]]:
    """The masked and the full spans of the terms without a layout or bitmap, and the tile lists they index."""
    if not reaches:
        return [], [], []
    edges = _concatenate(
        xp, [edge[..., None, :] for x in reaches for edge in (x.touched[0], *x.covered, x.touched[1])], 2
    )
    edges = xp.sort(edges, axis=-2) if len(reaches) > 1 else edges
    begin, end = edges[..., :-1, :], edges[..., 1:, :]

    def is_in(ranges: Iterable[tuple[IndexArray, IndexArray]]) -> Any:
        return _any(_within(begin, (limit[..., None, :] for limit in limits)) for limits in ranges)

    is_full, is_contiguous = is_in(x.covered for x in reaches), is_in(x.touched for x in reaches if x.flagged is None)
    first, count, lists = begin, xp.where(is_contiguous, end - begin, 0), [xp.arange(width, dtype=np.int32)]
    if flagged is not False:
        lists.append(block_csr.argsort(~flagged))
        before = xp.cumulative_sum(flagged.astype(np.int32), axis=-1, dtype=np.int32, include_initial=True)
        before = take(before[..., None, :], edges)
        is_sparse = is_in(x.touched for x in reaches) & xp.logical_not(is_contiguous)
        first = xp.where(is_sparse, width + before[..., :-1, :], first)
        count = xp.where(is_sparse, xp.diff(before, axis=-2), count)
    partial, full = (first, xp.where(is_full, 0, count)), (begin, xp.where(is_full, end - begin, 0))
    if len(reaches) == 1:  # Its full span lies between its two partial ones.
        partial, full = (first[..., ::2, :], partial[1][..., ::2, :]), (begin[..., 1:2, :], full[1][..., 1:2, :])
    return [partial], [full], lists


def _listed_tiles(
    xp: Any, listed_terms: list[tuple[Term, Reach]], unlisted: list[Reach], flagged: Any, grid: Pair, tile: Pair
) -> tuple[IndexArray, IndexArray]:
    """Lists the tiles that only the terms with a layout or bitmap reach.

    Also returns where each tile row's masked tiles, and then its full ones, start in that list.
    """
    keys, listed = [], []
    for term_index, (term, _) in enumerate(listed_terms):
        rows, columns, smallest = _candidates(xp, term, grid, tile)
        coverages = [_coverage(xp, *other, rows, columns, tile, smallest) for other in listed_terms]
        taken = [touched for touched, _ in coverages[:term_index]]
        for reach in unlisted:
            is_visited = True if reach.flagged is None else take(flagged.astype(np.int32), columns) > 0
            taken.append(is_visited & _within(columns, (take(limit, rows) for limit in reach.touched)))
        is_kept = coverages[term_index][0] & xp.logical_not(_any(taken))
        key = xp.where(is_kept, 2 * rows + _any(covered for _, covered in coverages).astype(np.int32), 2 * grid[0])
        keys.append(key)
        listed.append(columns)
    # A filler keeps the list from being empty.
    key = _concatenate(xp, [*keys, np.array([2 * grid[0]], np.int32)])
    tiles = _concatenate(xp, [*listed, np.zeros(1, np.int32)])
    permutation = block_csr.argsort(key)
    starts = block_csr.count_below(take(key, permutation), xp.arange(2 * grid[0] + 1, dtype=np.int32))
    return xp.clip(take(tiles, permutation), 0, grid[1] - 1), starts


def _coarsened(layout: Layout, tile: Pair) -> Layout:
    """The layout with its blocks merged until each is at least as large as a tile."""
    if _holds_tiles(layout, tile):
        return layout
    block = max(layout.block[0], tile[0]), max(layout.block[1], tile[1])
    rows, columns = map(operator.floordiv, layout.coordinates, grid_of(block, layout.block))
    return Layout.from_entries(rows, columns, layout.shape, block, None if layout.is_static else layout.capacity)


def _candidates(xp: Any, term: Term, grid: Pair, tile: Pair) -> tuple[IndexArray, IndexArray, Layout | None]:
    """The rows and columns of the tiles in the term's smallest layout, and that layout.

    For a term without a layout, it returns the whole grid of tiles and None.
    """
    if not term.layouts:
        rows, columns = xp.divmod(xp.arange(math.prod(grid), dtype=np.int32), grid[1])
        return rows, columns, None
    smallest = min(term.layouts, key=lambda layout: layout.capacity * math.prod(layout.block))
    layout = _coarsened(smallest, tile)
    tiles_m, tiles_n = grid_of(layout.block, tile)
    size = checks.count("the number of tiles in a mask's layout", layout.capacity * tiles_m * tiles_n)
    rows, columns = (
        (xp.asarray(index)[..., None] * factor + within).reshape((*layout.batch_shape, size))
        for index, factor, within in zip(
            layout.coordinates,
            (tiles_m, tiles_n),
            np.divmod(np.arange(tiles_m * tiles_n, dtype=np.int32), tiles_n),
            strict=True,
        )
    )
    return rows, columns, smallest


def _coverage(
    xp: Any, term: Term, reach: Reach, rows: IndexArray, columns: IndexArray, tile: Pair, smallest: Layout | None
) -> tuple[IndexArray, IndexArray]:
    """Whether the term may hold anywhere in each of some tiles of `smallest`, and whether it surely fills each."""
    touched, covered = (
        _within(columns, (take(limit, rows) for limit in limits)) for limits in (reach.touched, reach.covered)
    )
    if reach.flagged is not None:
        touched = touched & (take(reach.flagged.astype(np.int32), columns) > 0)
    for layout in term.layouts:
        covered = covered & _holds_tiles(layout, tile)
        if layout is not smallest:
            coarse = _coarsened(layout, tile)
            tiles_m, tiles_n = grid_of(coarse.block, tile)
            touched = touched & (block_csr.find(coarse.tables, rows // tiles_m, columns // tiles_n) >= 0)
    for bitmap in term.bitmaps:
        cells = in_groups(in_groups(bitmap.slots, tile[1] // CELL), tile[0] // CELL, -3)
        least, most = (
            take(jax.lax.collapse(reduce(cells, axis=(-3, -1)), -2), rows * cells.shape[-2] + columns)
            for reduce in (jnp.min, jnp.max)
        )
        touched, covered = touched & (most > EMPTY), covered & (least == FULL) & (most == FULL)
    return touched, xp.asarray(touched & covered)
