"""Which entries of a tile the mask lets through."""

import triton
import triton.language as tl

from jbs_kernels.attention.specs import Inputs, TermInputs
from jbs_kernels.attention.tiles import Place, matrix_of, per_token
from jbs_kernels.common.access import all_true, find_slot

CELL = tl.constexpr(16)


@triton.jit
def visible(inputs: Inputs, place: Place, CALL: tl.constexpr) -> tl.tensor:
    seen = _holds(inputs.terms[0], place, CALL.terms[0], CALL)
    for index in tl.static_range(1, len(CALL.terms)):
        seen |= _holds(inputs.terms[index], place, CALL.terms[index], CALL)
    if CALL.q.ragged:
        seen &= place.rows < CALL.q.length
    if CALL.k.ragged:
        seen &= place.columns < CALL.k.length
    return seen


@triton.jit
def _holds(given: tl.tuple, place: Place, TERM: tl.constexpr, CALL: tl.constexpr) -> tl.tensor:
    term = TermInputs(*given)
    number, rows, columns = place.number, place.rows, place.columns
    holds = all_true(rows, columns)
    bounds_ptr = matrix_of(term.bounds, TERM.bounds, number, 4)
    if TERM.bounded[0]:
        holds &= columns >= rows + tl.load(bounds_ptr)
    if TERM.bounded[1]:
        holds &= columns <= rows + tl.load(bounds_ptr + 1)
    if TERM.bounded[2]:
        holds &= rows < tl.load(bounds_ptr + 2)
    if TERM.bounded[3]:
        holds &= columns < tl.load(bounds_ptr + 3)
    if TERM.row_flags is not None:
        holds &= _read(term.flags[0], TERM.row_flags, CALL.q, number, rows) != 0
    if TERM.column_flags is not None:
        holds &= _read(term.flags[1], TERM.column_flags, CALL.k, number, columns) != 0
    for index in tl.static_range(len(TERM.ids)):
        row_ids = _read(term.ids[index][0], TERM.ids[index][0], TERM.id_sides[0], number, rows)
        column_ids = _read(term.ids[index][1], TERM.ids[index][1], TERM.id_sides[1], number, columns)
        holds &= tl.maximum(row_ids, -1) == tl.where(column_ids < 0, -2, column_ids)
    for index in tl.static_range(len(TERM.layouts)):
        holds &= find_slot(term.layouts[index], TERM.layouts[index], number, place.top, place.left) >= 0
    for index in tl.static_range(len(TERM.bitmaps)):
        holds &= _bits(term.bitmaps[index], place, TERM.bitmaps[index], CALL)
    return holds


@triton.jit
def _read(values_ptr: tl.tensor, MAP: tl.constexpr, X: tl.constexpr, number: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return per_token(matrix_of(values_ptr, MAP, number, X.length), X, tokens)


@triton.jit
def _bits(bitmap: tl.tuple, place: Place, MAPS: tl.constexpr, CALL: tl.constexpr) -> tl.tensor:
    """Reads one word for every 16 keys of a query, and spreads its bits."""
    HEIGHT: tl.constexpr = (CALL.q.length + CELL - 1) // CELL
    WIDTH: tl.constexpr = (CALL.k.length + CELL - 1) // CELL
    cells = tl.minimum(place.left // CELL + tl.arange(0, place.columns.numel // CELL), WIDTH - 1)
    if CALL.schedule.flipped:
        cells = cells[:, None]
    else:
        cells = cells[None, :]
    rows = tl.minimum(place.rows, CALL.q.length - 1)
    slots = tl.load(matrix_of(bitmap[0], MAPS[0], place.number, HEIGHT * WIDTH) + rows // CELL * WIDTH + cells)
    words = tl.load(matrix_of(bitmap[1], MAPS[1], place.number, MAPS[2] * CELL) + slots * CELL + rows % CELL)
    bits = 1 << tl.arange(0, CELL)
    if CALL.schedule.flipped:
        spread = (words.to(tl.int32)[:, None, :] & bits[None, :, None]).reshape(place.columns.numel, rows.numel)
    else:
        spread = (words.to(tl.int32)[:, :, None] & bits[None, None, :]).reshape(rows.numel, place.columns.numel)
    return spread != 0


@triton.jit
def isolated(weights: tl.tensor, tokens: tl.tensor, seen: tl.tensor) -> tl.tuple:
    """The operands of `weights @ tokens`, such that a token with NaN or an infinity reaches only the rows that see it.

    That token becomes zeros, and its weight NaN in those rows. Its bits are cleared, since Triton cannot compile every
    `where` that feeds a product.
    """
    BITS: tl.constexpr = tl.int32 if tokens.dtype == tl.float32 else tl.int16
    is_finite = tl.min((tl.abs(tokens.to(tl.float32)) < float("inf")).to(tl.int32), 1)
    cleared = tokens.to(BITS, bitcast=True) & (-is_finite).to(BITS)[:, None]
    return tl.where(seen & (is_finite[None, :] == 0), float("nan"), weights), cleared.to(tokens.dtype, bitcast=True)
