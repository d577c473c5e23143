"""`Plan`: the block-sparse schedule of a mask, which says which tiles each tile row visits and which need masking.

A tile row's tiles are stored as a few spans, so the plan of a causal or document mask needs no entry for each tile.
Only the tiles of layouts, bitmaps, functions, complements, positions and flagged columns are listed one by one. A plan
may include a tile that turns out to be empty, but never includes one twice. It is built in NumPy if it depends on no
JAX array.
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
from jbs.masks.intervals import in_groups
from jbs.masks.predicate import Predicate
from jbs.masks.reach import Reach, reach_of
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
    parts = jax.tree.leaves(rule.terms, is_leaf=lambda part: isinstance(part, Predicate))
    xp = jnp if any(isinstance(x.cells if isinstance(x, Predicate) else x, jax.Array) for x in parts) else np
    grid = grid_of(shape, tile)
    with jax.numpy_rank_promotion("allow"):
        reaches = [reach_of(xp, term, shape, tile) for term in terms]
        unlisted = [reach for term, reach in zip(terms, reaches, strict=True) if not _is_listed(term, shape, tile)]
        listed_terms = [
            (term, reach) for term, reach in zip(terms, reaches, strict=True) if _is_listed(term, shape, tile)
        ]
        flagged = _any(reach.flagged for reach in unlisted if reach.flagged is not None)
        partial, full, lists = _range_spans(xp, unlisted, flagged, grid[1])
        if listed_terms:
            listing = _from_layouts if all(term.layouts for term, _ in listed_terms) else _from_grid
            tile_list, first, counts = listing(xp, listed_terms, unlisted, flagged, shape, tile)
            first = first + grid[1] * len(lists)
            full.append((first[..., 1:, :], counts[..., 1:, :]))
            if not _is_whole_blocks(terms, shape, tile):
                partial.append((first[..., :1, :], counts[..., :1, :]))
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


def is_one_range(rule: Rule, tile: Pair, transposed: bool) -> bool:
    """Whether the plan that `build` gives is sure to have each tile row visit consecutive tiles."""
    term, shape = (transposed_term(rule.terms[0]), rule.shape[::-1]) if transposed else (rule.terms[0], rule.shape)
    return len(rule.terms) == 1 and term.column_flags is None and not _is_listed(term, shape, tile)


def row_ranges(span_table: IndexArray) -> IndexArray:
    """Each tile row's first tile, its end, and the furthest end up to that row, for a plan that `is_one_range`.

    `span_table` has each row's ends and then its shifts. An empty row begins and ends at 0.
    """
    xp: Any = jnp if isinstance(span_table, jax.Array) else np
    ends, shifts = xp.split(span_table, 2, axis=-1)
    end = xp.where(xp.diff(ends, prepend=np.int32(0)) > 0, ends + shifts, 0).max(-1)
    furthest = np.maximum.accumulate(end, -1) if xp is np else jax.lax.cummax(end, end.ndim - 1)
    return xp.stack([end - ends[..., -1], end, furthest], axis=-1)


def _is_listed(term: Term, shape: Pair, tile: Pair) -> bool:
    """Whether the term's tiles are tested one by one, because they need not form a range."""
    is_scattered = term.interval is not None and term.interval.is_listed(shape, tile)
    return bool(term.layouts or term.bitmaps or term.predicates or term.excluded or is_scattered)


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
    if shape[1] % tile[1] or any(term.excluded or term.predicates for term in terms):
        return False
    if any(jax.tree.leaves(dataclasses.replace(term, layouts=())) for term in terms):
        return False
    return all(_holds_tiles(layout, tile) for term in terms for layout in term.layouts)


def _holds_tiles(layout: Layout, tile: Pair) -> bool:
    return layout.block[0] >= tile[0] and layout.block[1] >= tile[1]


def transposed_term(term: Term) -> Term:
    """Enough of the term's transpose for a plan, which reads neither a bitmap's words nor a predicate's function."""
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
        interval=term.interval and dataclasses.replace(term.interval, transposed=True),
        predicates=tuple(dataclasses.replace(x, cells=x.cells.mT) for x in term.predicates),
        excluded=tuple(map(transposed_term, term.excluded)),
    )


def _range_spans(
    xp: Any, reaches: list[Reach], flagged: Any, width: int
) -> tuple[list[Spans], list[Spans], list[IndexArray]]:
    """The masked and the full spans of the terms that are not listed, and the tile lists they index."""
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


def _in_range_spans(unlisted: list[Reach], flagged: Any, rows: IndexArray, columns: IndexArray) -> Any:
    """Whether `_range_spans` visits each of some tiles already."""
    return _any(
        (True if reach.flagged is None else take(flagged.astype(np.int32), columns) > 0)
        & _within(columns, (take(limit, rows) for limit in reach.touched))
        for reach in unlisted
    )


def _from_grid(
    xp: Any, listed_terms: list[tuple[Term, Reach]], unlisted: list[Reach], flagged: Any, shape: Pair, tile: Pair
) -> tuple[IndexArray, IndexArray, IndexArray]:
    """Lists the tiles that only the listed terms reach, by testing every tile.

    Also returns where each tile row's masked tiles and its full ones start in that list, and how many they are. Both
    are `[..., 2, tile rows]`.
    """
    height, width = grid_of(shape, tile)
    tiles = xp.arange(checks.count("the number of tiles in a mask", height * width), dtype=np.int32)
    rows, columns = tiles // width, tiles % width
    coverages = [_coverage(xp, *listed, rows, columns, shape, tile) for listed in listed_terms]
    touched, covered = map(_any, zip(*coverages, strict=True))
    is_kept = touched & xp.logical_not(_in_range_spans(unlisted, flagged, rows, columns))
    kinds = xp.where(is_kept, covered.astype(np.int32), 2)
    kinds = kinds.reshape((*kinds.shape[:-1], height, width))
    tile_list = xp.sort(kinds * width + xp.arange(width, dtype=np.int32), axis=-1) % width
    masked, full = ((kinds == kind).sum(-1, dtype=np.int32) for kind in (0, 1))
    first = xp.stack([0 * masked, masked], axis=-2) + width * xp.arange(height, dtype=np.int32)
    return tile_list.reshape((*kinds.shape[:-2], height * width)), first, xp.stack([masked, full], axis=-2)


def _from_layouts(
    xp: Any, listed_terms: list[tuple[Term, Reach]], unlisted: list[Reach], flagged: Any, shape: Pair, tile: Pair
) -> tuple[IndexArray, IndexArray, IndexArray]:
    """As `_from_grid`, for terms that all have a layout. It tests only the tiles of stored blocks."""
    keys, listed, grid = [], [], grid_of(shape, tile)
    for term_index, (term, _) in enumerate(listed_terms):
        rows, columns, smallest = _candidates(xp, term, tile)
        coverages = [_coverage(xp, *other, rows, columns, shape, tile, smallest) for other in listed_terms]
        taken = [touched for touched, _ in coverages[:term_index]]
        taken.append(_in_range_spans(unlisted, flagged, rows, columns))
        is_kept = coverages[term_index][0] & xp.logical_not(_any(taken))
        key = xp.where(is_kept, 2 * rows + _any(covered for _, covered in coverages).astype(np.int32), 2 * grid[0])
        keys.append(key)
        listed.append(columns)
    # A filler keeps the list from being empty.
    key = _concatenate(xp, [*keys, np.array([2 * grid[0]], np.int32)])
    tiles = _concatenate(xp, [*listed, np.zeros(1, np.int32)])
    permutation = block_csr.argsort(key)
    starts = block_csr.count_below(take(key, permutation), xp.arange(2 * grid[0] + 1, dtype=np.int32))
    first, counts = (x.reshape((*x.shape[:-1], grid[0], 2)).mT for x in (starts[..., :-1], xp.diff(starts)))
    return xp.clip(take(tiles, permutation), 0, grid[1] - 1), first, counts


def _coarsened(layout: Layout, tile: Pair) -> Layout:
    """The layout with its blocks merged until each is at least as large as a tile."""
    if _holds_tiles(layout, tile):
        return layout
    block = max(layout.block[0], tile[0]), max(layout.block[1], tile[1])
    rows, columns = map(operator.floordiv, layout.coordinates, grid_of(block, layout.block))
    return Layout.from_entries(rows, columns, layout.shape, block, None if layout.is_static else layout.capacity)


def _candidates(xp: Any, term: Term, tile: Pair) -> tuple[IndexArray, IndexArray, Layout]:
    """The rows and columns of the tiles in the term's smallest layout, and that layout."""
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
    xp: Any,
    term: Term,
    reach: Reach,
    rows: IndexArray,
    columns: IndexArray,
    shape: Pair,
    tile: Pair,
    smallest: Layout | None = None,
) -> tuple[IndexArray, IndexArray]:
    """Whether the term may hold anywhere in each of some tiles, and whether it surely fills each.

    If the tiles are known to lie in a layout, that is `smallest`.
    """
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
    parts = [_of_cells(x.slots, CELL, rows, columns, tile) for x in term.bitmaps]
    parts += [_of_cells(x.cells, x.cell, rows, columns, tile) for x in term.predicates]
    parts += [] if term.interval is None else [term.interval.coverage(shape, tile, rows, columns)]
    for other in term.excluded:
        is_touched, is_covered = _coverage(xp, other, reach_of(xp, other, shape, tile), rows, columns, shape, tile)
        parts.append([~is_covered, ~is_touched])
    for is_touched, is_covered in parts:
        touched, covered = touched & is_touched, covered & is_covered
    return touched, xp.asarray(touched & covered)


def _of_cells(cells: Any, cell: int, rows: IndexArray, columns: IndexArray, tile: Pair) -> list[jax.Array]:
    """The coverage of some tiles, from square cells that are each `EMPTY`, `FULL` or greater."""
    (tall, wide), (tiles_m, tiles_n) = grid_of(tile, (cell, cell)), grid_of((cell, cell), tile)
    groups = in_groups(in_groups(cells if isinstance(cells, jax.Array) else np.asarray(cells), wide), tall, -3)
    least, most = (
        take(
            reduce(axis=(-3, -1)).reshape((*groups.shape[:-4], groups.shape[-4] * groups.shape[-2])).astype(np.int32),
            rows // tiles_m * groups.shape[-2] + columns // tiles_n,
        )
        for reduce in (groups.min, groups.max)
    )
    return [most > EMPTY, (least == FULL) & (most == FULL)]
