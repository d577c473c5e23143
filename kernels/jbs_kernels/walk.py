"""Products whose first operand is sparse. `jbs_kernels.product` has the conventions."""

import triton
import triton.language as tl

from jbs_kernels.access import (
    clamp,
    line_column,
    line_range,
    line_slot,
    load_tile,
    panel_index,
    slot_corner,
    table_of,
)
from jbs_kernels.product import WINDOW, add_product, lowest_bit, store_tile, zeros


@triton.jit
def walk_kernel(
    a: tl.tensor,
    a_lines: tl.tuple,
    b: tl.tensor,
    b_lines: tl.tuple,
    out_coordinates: tl.tuple,
    order_ptr: tl.tensor,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    TILES: tl.constexpr,
    SUMMED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program computes one `rows` x `columns` tile of the result. B and the result may be sparse.

    It walks along one block row of A, `depth` columns at a time. The traffic from L2 sets the speed
    of small blocks, so against a dense B the tile is as wide as the registers allow.
    The slots of a sparse result are taken in the given `order`, if there is one.
    """
    program = tl.program_id(0)
    if OUT.sparse:
        DOWN: tl.constexpr = OUT.block_rows // TILES.rows
        ACROSS: tl.constexpr = OUT.block_columns // TILES.columns
        slot = program // (DOWN * ACROSS) % OUT.capacity
        matrix = program // (DOWN * ACROSS * OUT.capacity)
        if order_ptr is not None:
            slot = clamp(tl.load(table_of(order_ptr, OUT, matrix * SUMMED, OUT.capacity) + slot), OUT.capacity - 1)
        row, column, is_used = slot_corner(out_coordinates, OUT, matrix * SUMMED, slot)
        row += program // ACROSS % DOWN * TILES.rows
        column += program % ACROSS * TILES.columns
    else:
        matrix, row, column = banded_tile(program, OUT, TILES)
        row *= TILES.rows
        slot = 0
        is_used = True

    total = zeros(TILES, TILES.columns)
    for term in range(SUMMED):
        batch = matrix * SUMMED + term
        begin, end = line_range(a_lines, A, batch, row // A.block_rows)
        end = tl.where(is_used, end, begin)
        if B.sparse:
            total = _add_meeting(total, a, a_lines, b, b_lines, batch, row, column, begin, end, A, B, TILES, PRECISION)
        else:
            STEPS: tl.constexpr = A.block_columns // TILES.depth
            k, a_slot = locate(a_lines, A, batch, begin * STEPS, TILES)
            for step in range(begin * STEPS, end * STEPS):
                total = _add_step(total, a, b, batch, a_slot, row, column, k, A, B, TILES, PRECISION)
                k, a_slot = locate(a_lines, A, batch, step + 1, TILES)
    store_tile(total, overflow_ptr, out_ptr, matrix, slot, row, column, OUT, TILES)


@triton.jit
def strip_kernel(
    a: tl.tensor,
    a_lines: tl.tuple,
    b: tl.tensor,
    order_ptr: tl.tensor,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    TILES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`walk_kernel` for a dense B and result, where one program computes `repeats` tiles of a whole block row.

    A tile that fills a multiprocessor has no neighbour to hide its start behind. So one flat loop
    runs through all the tiles, and the next one is loading while the last is stored. Programs are
    then few and uneven, so they take the block rows in an `order` that puts the longest first.
    """
    STEPS: tl.constexpr = A.block_columns // TILES.depth
    batch, turn, column = banded_tile(tl.program_id(0), OUT, TILES)
    line = clamp(tl.load(table_of(order_ptr, A, batch, A.grid_rows) + turn), A.grid_rows - 1)
    row = line * A.block_rows
    begin, end = line_range(a_lines, A, batch, line)

    total = zeros(TILES, TILES.columns)
    if end <= begin:
        for repeat in range(TILES.repeats):
            store_tile(total, overflow_ptr, out_ptr, batch, 0, row, column + repeat * TILES.columns, OUT, TILES)
    # The pipeline runs the loads ahead of the stores, so each side keeps its own place.
    load_step = begin * STEPS
    load_column = column
    step = load_step
    k, a_slot = locate(a_lines, A, batch, load_step, TILES)
    for _ in range((end - begin) * STEPS * TILES.repeats):
        total = _add_step(total, a, b, batch, a_slot, row, load_column, k, A, B, TILES, PRECISION)
        is_last = load_step == end * STEPS - 1
        load_step = tl.where(is_last, begin * STEPS, load_step + 1)
        load_column += tl.where(is_last, TILES.columns, 0)
        k, a_slot = locate(a_lines, A, batch, load_step, TILES)
        step += 1
        if step == end * STEPS:
            store_tile(total, overflow_ptr, out_ptr, batch, 0, row, column, OUT, TILES)
            total = zeros(TILES, TILES.columns)
            step = begin * STEPS
            column += TILES.columns


@triton.jit
def banded_tile(program: tl.tensor, OUT: tl.constexpr, TILES: tl.constexpr) -> tl.tuple:
    """A program's matrix, row of tiles and first column in a dense result.

    Programs that run together cover `band` columns of tiles, whose part of B then stays in L2. The tiles
    of a program's repeats, or of a cluster, count as one.
    """
    WIDTH: tl.constexpr = TILES.columns * TILES.repeats * TILES.cluster
    DOWN: tl.constexpr = (OUT.rows + TILES.rows - 1) // TILES.rows
    ACROSS: tl.constexpr = (OUT.columns + WIDTH - 1) // WIDTH
    tile = program % (DOWN * ACROSS)
    band_start = tile // (DOWN * TILES.band) * TILES.band
    band_width = tl.minimum(ACROSS - band_start, TILES.band)
    tile -= band_start * DOWN
    return program // (DOWN * ACROSS), tile // band_width, (band_start + tile % band_width) * WIDTH


@triton.jit
def locate(a_lines: tl.tuple, A: tl.constexpr, batch: tl.tensor, step: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    """The column and slot of A at a step of the walk.

    Loops call this a step early. Triton gives half its stages to a table read that a tile's load
    depends on directly, but none to one that is carried over from the last iteration.
    """
    STEPS: tl.constexpr = A.block_columns // TILES.depth
    place = tl.minimum(step // STEPS, A.capacity - 1)
    k = line_column(a_lines, A, batch, place) * A.block_columns + step % STEPS * TILES.depth
    return k, line_slot(a_lines, A, batch, place)


@triton.jit
def _add_step(
    total: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    batch: tl.tensor,
    a_slot: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    k: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    TILES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    x = load_tile(a, A, panel_index(A, batch, a_slot), row, k, TILES.rows, TILES.depth)
    y = load_tile(b, B, panel_index(B, batch, 0), column, k, TILES.columns, TILES.depth)
    return add_product(total, x, y, A, B, TILES, PRECISION)


@triton.jit
def _add_meeting(
    total: tl.tensor,
    a: tl.tensor,
    a_lines: tl.tuple,
    b: tl.tensor,
    b_lines: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    a_place: tl.tensor,
    a_end: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    TILES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Adds the products of the blocks that meet in a block row of A and one of B.

    The two sorted lines are merged a window at a time. The matches become two bit sets, whose n-th
    bits belong together, so the inner loop has no branch and its loads can be pipelined.
    """
    STEPS: tl.constexpr = A.block_columns // TILES.depth
    lanes = tl.arange(0, WINDOW)
    a_columns_ptr = table_of(a_lines[1], A, batch, A.capacity) + lanes
    b_columns_ptr = table_of(b_lines[1], B, batch, B.capacity) + lanes
    b_place, b_end = line_range(b_lines, B, batch, column // B.block_rows)
    while (a_place < a_end) & (b_place < b_end):
        in_a = a_place + lanes < a_end
        in_b = b_place + lanes < b_end
        a_columns = tl.load(a_columns_ptr + a_place, mask=in_a, other=0)
        b_columns = tl.load(b_columns_ptr + b_place, mask=in_b, other=0)
        meet = ((a_columns[:, None] == b_columns[None, :]) & in_a[:, None] & in_b[None, :]).to(tl.int32)
        a_hits = tl.max(meet, 1)
        a_bits = tl.sum(a_hits.to(tl.int64) << lanes)
        b_bits = tl.sum(tl.max(meet, 0).to(tl.int64) << lanes)
        a_slot = line_slot(a_lines, A, batch, a_place + lowest_bit(a_bits))
        b_slot = line_slot(b_lines, B, batch, b_place + lowest_bit(b_bits))
        for step in range(tl.sum(a_hits) * STEPS):
            k = step % STEPS * TILES.depth
            if A.ragged_columns:
                k += line_column(a_lines, A, batch, a_place + lowest_bit(a_bits)) * A.block_columns
            x = load_tile(a, A, panel_index(A, batch, a_slot), row, k, TILES.rows, TILES.depth)
            y = load_tile(b, B, panel_index(B, batch, b_slot), column, k, TILES.columns, TILES.depth)
            total = add_product(total, x, y, A, B, TILES, PRECISION)
            is_done = tl.where(step % STEPS == STEPS - 1, 1, 0)
            a_bits &= a_bits - is_done
            b_bits &= b_bits - is_done
            a_slot = line_slot(a_lines, A, batch, a_place + lowest_bit(a_bits))
            b_slot = line_slot(b_lines, B, batch, b_place + lowest_bit(b_bits))
        a_last = line_column(a_lines, A, batch, tl.minimum(a_place + WINDOW, a_end) - 1)
        b_last = line_column(b_lines, B, batch, tl.minimum(b_place + WINDOW, b_end) - 1)
        a_place += tl.where(a_last <= b_last, WINDOW, 0)
        b_place += tl.where(b_last <= a_last, WINDOW, 0)
    return total
