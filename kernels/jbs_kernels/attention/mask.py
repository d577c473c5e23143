"""Evaluates the mask element by element on a tile of scores, as `jbs.masks.rule.Rule.visible` does in JAX."""

import triton
import triton.language as tl

from jbs_kernels.attention.scores import evaluate
from jbs_kernels.attention.specs import Inputs, TermInputs
from jbs_kernels.attention.tiles import TileCoords, matrix_of, per_token
from jbs_kernels.common.access import all_true, find_slot

CELL = tl.constexpr(16)


@triton.jit
def visible(inputs: Inputs, coords: TileCoords, CALL: tl.constexpr, UNPACK: tl.constexpr = None) -> tl.tensor:
    """A boolean tile that is true where the query sees the key and both are in bounds.

    `UNPACK` takes the place of `_bitmap_bits`, which makes tensors of its own and so cannot run in Gluon.
    """
    is_visible = _term_holds(inputs.terms[0], coords, CALL.terms[0], CALL, UNPACK)
    for index in tl.static_range(1, len(CALL.terms)):
        is_visible |= _term_holds(inputs.terms[index], coords, CALL.terms[index], CALL, UNPACK)
    if CALL.q.partial_tile and CALL.dout is not None:  # The forward pass never stores such a row, nor sums over it.
        is_visible &= coords.rows < CALL.q.length
    if CALL.k.partial_tile:
        is_visible &= coords.columns < CALL.k.length
    return is_visible


@triton.jit
def visible_at(
    inputs: Inputs, batch_head: tl.tensor, rows: tl.tensor, columns: tl.tensor, CALL: tl.constexpr
) -> tl.tensor:
    """`visible` for any rows and columns that broadcast to a tile. The mask must have no layout or bitmap."""
    return visible(inputs, TileCoords(batch_head, batch_head, 0, 0, rows, columns, (rows, -columns)), CALL)


@triton.jit
def _is_stored(csr: tl.tuple, LAYOUT: tl.constexpr, coords: TileCoords) -> tl.tensor:
    """Whether a layout stores the tile's block or, where a tile spans several small blocks, each entry's."""
    row, column = coords.q_start, coords.kv_start
    if LAYOUT.block_rows < 16 or LAYOUT.block_columns < 16:
        row, column = tl.minimum(coords.rows, LAYOUT.rows - 1), coords.columns
    return find_slot(csr, LAYOUT, coords.batch_head, row, column) >= 0


@triton.jit
def _term_holds(
    raw_term: tl.tuple, coords: TileCoords, TERM: tl.constexpr, CALL: tl.constexpr, UNPACK: tl.constexpr
) -> tl.tensor:
    """The AND of one term's conditions."""
    term = TermInputs(*raw_term)
    batch_head, rows, columns = coords.batch_head, coords.rows, coords.columns
    holds = all_true(rows, columns)
    if TERM.bounds is not None:
        bounds_ptr = matrix_of(term.bounds, TERM.bounds, batch_head, 4)
    if TERM.bounded[0]:
        holds &= columns >= rows + tl.load(bounds_ptr)
    if TERM.bounded[1]:
        holds &= columns <= rows + tl.load(bounds_ptr + 1)
    if TERM.bounded[2]:
        holds &= rows < tl.load(bounds_ptr + 2)
    if TERM.bounded[3]:
        holds &= columns < tl.load(bounds_ptr + 3)
    if TERM.row_flags is not None:
        holds &= _read(term.flags[0], TERM.row_flags, CALL.q, batch_head, rows) != 0
    if TERM.column_flags is not None:
        holds &= _read(term.flags[1], TERM.column_flags, CALL.k, batch_head, columns) != 0
    for index in tl.static_range(len(TERM.ids)):
        row_ids = _read(term.ids[index][0], TERM.ids[index][0], TERM.id_sides[0], batch_head, rows)
        column_ids = _read(term.ids[index][1], TERM.ids[index][1], TERM.id_sides[1], batch_head, columns)
        # Negative ids are padding. They become -1 for rows and -2 for columns, so that they never match.
        holds &= tl.maximum(row_ids, -1) == tl.where(column_ids < 0, -2, column_ids)
    for index in tl.static_range(len(TERM.layouts)):
        holds &= _is_stored(term.layouts[index], TERM.layouts[index], coords)
    for index in tl.static_range(len(TERM.bitmaps)):
        pointers = _bitmap_of(term.bitmaps[index], TERM.bitmaps[index], batch_head, CALL)
        holds &= _bitmap_bits(pointers, coords, CALL) if UNPACK is None else UNPACK(pointers, coords, CALL)
    for index in tl.static_range(len(TERM.functions)):
        holds &= evaluate(TERM.functions[index], term.functions[index], coords)
    for index in tl.static_range(len(TERM.excluded)):
        holds &= ~_term_holds(term.excluded[index], coords, TERM.excluded[index], CALL, UNPACK)
    return holds


@triton.jit
def _read(
    values_ptr: tl.tensor, MAP: tl.constexpr, X: tl.constexpr, batch_head: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    return per_token(matrix_of(values_ptr, MAP, batch_head, X.length), X, tokens)


@triton.jit
def _bitmap_of(bitmap: tl.tuple, MAPS: tl.constexpr, batch_head: tl.tensor, CALL: tl.constexpr) -> tl.tuple:
    """Points to a batch-head's (slots, words). `MAPS` is their two batch maps followed by the number of slots."""
    CELLS: tl.constexpr = (CALL.q.length + CELL - 1) // CELL * ((CALL.k.length + CELL - 1) // CELL)
    return matrix_of(bitmap[0], MAPS[0], batch_head, CELLS), matrix_of(bitmap[1], MAPS[1], batch_head, MAPS[2] * CELL)


@triton.jit
def _bitmap_bits(pointers: tl.tuple, coords: TileCoords, CALL: tl.constexpr) -> tl.tensor:
    """Unpacks a tile of a bitmap, which has one 16-bit word for every 16 keys of a query."""
    WIDTH: tl.constexpr = (CALL.k.length + CELL - 1) // CELL
    cells = tl.minimum(coords.kv_start // CELL + tl.arange(0, coords.columns.numel // CELL), WIDTH - 1)
    if CALL.schedule.kv_major:
        cells = cells[:, None]
    else:
        cells = cells[None, :]
    rows = tl.minimum(coords.rows, CALL.q.length - 1)
    slots = tl.load(pointers[0] + rows // CELL * WIDTH + cells)
    words = tl.load(pointers[1] + slots * CELL + rows % CELL)
    bits = 1 << tl.arange(0, CELL)
    if CALL.schedule.kv_major:
        unpacked = (words.to(tl.int32)[:, None, :] & bits[None, :, None]).reshape(coords.columns.numel, rows.numel)
    else:
        unpacked = (words.to(tl.int32)[:, :, None] & bits[None, None, :]).reshape(rows.numel, coords.columns.numel)
    return unpacked != 0
