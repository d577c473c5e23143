"""`Rule`: the normal form to which every mask is lowered, once its shape and `q_offset` are known.

A rule is an OR of terms, and a term is an AND of simple conditions. Rows are queries and columns are keys. Each array
in a rule has two axes after its batch axes, and the last batch axis is that of the heads.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbs.base import checks
from jbs.base.checks import Pair, Shape
from jbs.expressions.program import Function
from jbs.expressions.tiles import on_tiles
from jbs.masks.bitmaps import CELL, Bitmap
from jbs.masks.intervals import Interval
from jbs.masks.predicate import Predicate
from jbs.sparse import block_csr, padding
from jbs.sparse.block_csr import IndexArray
from jbs.sparse.layout import Layout, grid_of

type Bound = int | jax.Array | None  # an array is int32 `[..., 1, 1]`

MAX_TERMS = 64


def check_terms(count: int) -> None:
    if count > MAX_TERMS:
        raise ValueError(
            f"the mask has over {MAX_TERMS} terms when it is multiplied out as an OR of ANDs; "
            "write it with jbs.masks.from_mod"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """Conditions that must all hold for a row to see a column. A field that is None or () sets no condition."""

    low: Bound = None  # low <= column - row
    high: Bound = None  # column - row <= high
    rows: Bound = None  # row < rows
    columns: Bound = None  # column < columns
    row_flags: jax.Array | None = None  # boolean [..., T, 1]
    column_flags: jax.Array | None = None  # boolean [..., 1, S]
    ids: tuple[tuple[jax.Array, jax.Array], ...] = ()  # int32 [..., T, 1] and [..., 1, S]: equal, and not negative
    layouts: tuple[Layout, ...] = ()
    bitmaps: tuple[Bitmap, ...] = ()
    interval: Interval | None = None
    predicates: tuple[Predicate, ...] = ()
    excluded: tuple[Term, ...] = ()  # None of these may hold.

    @property
    def nested(self) -> list[Term]:
        """This term, and all the excluded ones inside it."""
        return [self, *(inner for term in self.excluded for inner in term.nested)]

    @property
    def bounds(self) -> tuple[Bound, Bound, Bound, Bound]:
        return self.low, self.high, self.rows, self.columns

    def functions(self, shape: Pair) -> list[Function]:
        """The conditions that a backend evaluates as compiled functions."""
        return [x.function for x in self.predicates] + ([self.interval.function(shape)] if self.interval else [])

    def __and__(self, other: Term) -> Term:
        def both(name: str, on_ints: Callable[..., Any], on_arrays: Callable[..., Any]) -> Any:
            a, b = getattr(self, name), getattr(other, name)
            if a is None or b is None:
                return b if a is None else a
            if isinstance(a, int) and isinstance(b, int):
                return on_ints(a, b)
            checks.broadcast_batches(**{"one mask": jnp.shape(a)[:-2], "another": jnp.shape(b)[:-2]})
            with jax.numpy_rank_promotion("allow"):
                return on_arrays(a, b)

        return Term(
            both("low", max, jnp.maximum),
            both("high", min, jnp.minimum),
            both("rows", min, jnp.minimum),
            both("columns", min, jnp.minimum),
            both("row_flags", min, jnp.logical_and),
            both("column_flags", min, jnp.logical_and),
            self.ids + other.ids,
            self.layouts + other.layouts,
            self.bitmaps + other.bitmaps,
            self.interval & other.interval if self.interval and other.interval else self.interval or other.interval,
            self.predicates + other.predicates,
            self.excluded + other.excluded,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rule:
    """A mask, lowered for one number of queries and keys.

    Attributes:
        shape: `(T, S)`.
        terms: A row sees a column if any of them holds.
        lost: int32 `[..., 1, 1]` flags, set where the mask's data overflowed its capacity or int32.
    """

    shape: Pair = dataclasses.field(metadata={"static": True})
    terms: tuple[Term, ...] = (Term(),)
    lost: tuple[jax.Array, ...] = ()

    def __and__(self, other: Rule) -> Rule:
        return self._with([a & b for a in self.terms for b in other.terms], other)

    def __or__(self, other: Rule) -> Rule:
        return self._with([*self.terms, *other.terms], other)

    def __invert__(self) -> Rule:
        check_terms(len(self.nested_terms))
        return Rule(self.shape, (Term(excluded=self.terms),), self.lost)

    def _with(self, terms: list[Term], other: Rule) -> Rule:
        check_terms(len(terms))
        return Rule(self.shape, tuple(terms), self.lost + other.lost)

    @property
    def nested_terms(self) -> list[Term]:
        return [inner for term in self.terms for inner in term.nested]

    @property
    def layouts(self) -> list[Layout]:
        return [layout for term in self.nested_terms for layout in term.layouts]

    @property
    def batch_shape(self) -> Shape:
        parts = jax.tree.leaves(self, is_leaf=lambda part: isinstance(part, Layout))
        batches = {part.batch_shape if isinstance(part, Layout) else jnp.shape(part)[:-2] for part in parts}
        return checks.broadcast_batches(**{f"part {n} of the mask": batch for n, batch in enumerate(batches, 1)})

    @property
    def overflow(self) -> list[jax.Array]:
        """Flags over the batch axes, set where something overflowed, so that the rule is not the intended mask."""
        return padding.overflow_flags(*self.layouts) + [flags[..., 0, 0] for flags in self.lost]

    def visible(self, tops: IndexArray, lefts: IndexArray, tile: Pair) -> jax.Array:
        """Evaluates the mask on `n` tiles. The result is boolean `[..., n, *tile]`, and False outside the matrix.

        `tops` and `lefts` are the tiles' first rows and columns, `[..., n]`. Each is either 0 or a multiple of the
        tile's size, which must then be a power of two. A tile with a negative corner is all False.
        """
        with jax.numpy_rank_promotion("allow"):
            return self.visible_at(*positions(tops, lefts, tile))

    def visible_at(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        """The same, given the tiles' `positions`. A rule with no layout or bitmap takes any rows and columns."""
        with jax.numpy_rank_promotion("allow"):
            inside = (rows >= 0) & (rows < self.shape[0]) & (columns >= 0) & (columns < self.shape[1])
            return inside & functools.reduce(
                operator.or_, (_holds(term, rows, columns, self.shape) for term in self.terms)
            )


def positions(tops: IndexArray, lefts: IndexArray, tile: Pair) -> tuple[jax.Array, jax.Array]:
    """The rows, `[..., n, height, 1]`, and columns, `[..., n, 1, width]`, of the tiles at some corners."""
    rows, columns = (
        jnp.asarray(corner)[..., None] + block_csr.arange_like(corner[..., None], size)
        for corner, size in ((tops, tile[0]), (lefts, tile[1]))
    )
    return rows[..., :, None], columns[..., None, :]


def look_up(table: IndexArray, index: jax.Array) -> jax.Array:
    """Gathers from a table, with its last two axes flattened, at a `[..., n, height, width]` index. -1 outside."""
    found = block_csr.take(jax.lax.collapse(jnp.asarray(table), -2), jax.lax.collapse(index, -3))
    return jnp.asarray(found).reshape(found.shape[:-1] + index.shape[-3:])


def block_slots(layout: Layout, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """The slot of the block under each entry of some tiles, or -1. Axes along which it is constant have size 1."""
    (bm, bn), tile = layout.block, (rows.shape[-2], columns.shape[-1])
    cells = jnp.broadcast_arrays(rows[..., ::bm, :] // bm, columns[..., ::bn] // bn)
    slots = jnp.asarray(block_csr.find(layout.tables, *(jax.lax.collapse(index, -3) for index in cells)))
    slots = slots.reshape(slots.shape[:-1] + cells[0].shape[-3:])
    for axis, size, block, count in zip((-2, -1), tile, layout.block, grid_of(tile, layout.block), strict=True):
        if count > 1:
            slots = jax.lax.slice_in_dim(slots.repeat(block, axis), 0, size, axis=axis)
    return slots


def _holds(term: Term, rows: jax.Array, columns: jax.Array, shape: Pair) -> Any:
    low, high, row_end, column_end = (x[..., None] if isinstance(x, jax.Array) else x for x in term.bounds)
    conditions = [
        True if low is None else columns >= rows + low,
        True if high is None else columns <= rows + high,
        True if row_end is None else rows < row_end,
        True if column_end is None else columns < column_end,
    ]
    for flags, index in ((term.row_flags, rows), (term.column_flags, columns)):
        if flags is not None:
            conditions.append(look_up(flags.astype(jnp.int32), index) > 0)
    for row_ids, column_ids in term.ids:
        query_ids = look_up(row_ids, rows)
        conditions.append((query_ids >= 0) & (query_ids == look_up(column_ids, columns)))
    conditions += [block_slots(layout, rows, columns) >= 0 for layout in term.layouts]
    for bitmap in term.bitmaps:
        slots = look_up(bitmap.slots, rows // CELL * bitmap.slots.shape[-1] + columns[..., ::CELL] // CELL)
        words = look_up(bitmap.words.astype(jnp.int32), slots * CELL + rows % CELL)
        conditions.append((words.repeat(CELL, -1)[..., : columns.shape[-1]] >> columns % CELL) & 1 == 1)
    conditions += [on_tiles(function, rows, columns, shape[1])[0] for function in term.functions(shape)]
    conditions += [jnp.logical_not(_holds(other, rows, columns, shape)) for other in term.excluded]
    return functools.reduce(operator.and_, conditions)
