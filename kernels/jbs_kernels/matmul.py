"""Matrix products. Each kernel computes `out[i, j] = sum(A[i, k] * B[j, k])`, so B comes transposed.

Batch numbers count the summed axes fastest: matrix `n` of the result is the sum over batch numbers
`n * SUMMED` to `(n + 1) * SUMMED`. One program makes all of each sum, in a fixed order.
"""

import triton
import triton.language as tl

from jbs_kernels.access import (
    batch_index,
    inside,
    line_column,
    line_range,
    line_slot,
    load_tile,
    offsets,
    panel_index,
    poisoned,
    slot_corner,
    table_of,
)

# The blocks of two lines are matched this many at a time, one for each bit of an integer.
WINDOW = tl.constexpr(64)


@triton.jit
def walk_kernel(
    a: tl.tensor,
    a_lines: tl.tuple,
    b: tl.tensor,
    b_lines: tl.tuple,
    out_coordinates: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    TILES: tl.constexpr,
    SUMMED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A product with a sparse A. One program computes one `rows` x `columns` tile of the result.

    It walks along one block row of A, `depth` columns at a time. The speed of small blocks is set by
    the traffic from L2, so against a dense B the tile is as wide as the registers allow. Programs
    that run together cover `band` columns of tiles, whose part of B then stays in L2.
    """
    program = tl.program_id(0)
    if OUT.sparse:
        DOWN: tl.constexpr = OUT.block_rows // TILES.rows
        ACROSS: tl.constexpr = OUT.block_columns // TILES.columns
        slot = program // (DOWN * ACROSS) % OUT.capacity
        matrix = program // (DOWN * ACROSS * OUT.capacity)
        top = program // ACROSS % DOWN * TILES.rows
        left = program % ACROSS * TILES.columns
        row, column, is_used = slot_corner(out_coordinates, OUT, matrix * SUMMED, slot)
        row += top
        column += left
    else:
        DOWN: tl.constexpr = (OUT.rows + TILES.rows - 1) // TILES.rows
        ACROSS: tl.constexpr = (OUT.columns + TILES.columns - 1) // TILES.columns
        slot = 0
        matrix = program // (DOWN * ACROSS)
        tile = program % (DOWN * ACROSS)
        band_start = tile // (DOWN * TILES.band) * TILES.band
        band_width = tl.minimum(ACROSS - band_start, TILES.band)
        tile -= band_start * DOWN
        row = tile // band_width * TILES.rows
        column = (band_start + tile % band_width) * TILES.columns
        top = row
        left = column
        is_used = True

    total = _zeros(TILES)
    for term in range(SUMMED):
        batch = matrix * SUMMED + term
        begin, end = line_range(a_lines, A, batch, row // A.block_rows)
        end = tl.where(is_used, end, begin)
        if B.sparse:
            total = _add_meeting(total, a, a_lines, b, b_lines, batch, row, column, begin, end, A, B, TILES, PRECISION)
        elif TILES.parts == 2:
            STEPS: tl.constexpr = A.block_columns // TILES.depth
            place = tl.minimum(begin, A.capacity - 1)
            block = line_column(a_lines, A, batch, place)
            a_slot = line_slot(a_lines, A, batch, place)
            for step in range(begin * STEPS, end * STEPS):
                k = block * A.block_columns + step % STEPS * TILES.depth
                x = load_tile(a, A, panel_index(A, batch, a_slot), row, k, TILES.rows, TILES.depth)
                y = load_tile(b, B, panel_index(B, batch, 0), column, k, TILES.columns, TILES.depth)
                total = _add_product(total, x, y, TILES, PRECISION)
                place = tl.minimum((step + 1) // STEPS, A.capacity - 1)
                block = line_column(a_lines, A, batch, place)
                a_slot = line_slot(a_lines, A, batch, place)
        else:
            STEPS: tl.constexpr = A.block_columns // TILES.depth
            for step in range(begin * STEPS, end * STEPS):
                place = step // STEPS
                k = line_column(a_lines, A, batch, place) * A.block_columns + step % STEPS * TILES.depth
                a_panel = panel_index(A, batch, line_slot(a_lines, A, batch, place))
                x = load_tile(a, A, a_panel, row, k, TILES.rows, TILES.depth)
                y = load_tile(b, B, panel_index(B, batch, 0), column, k, TILES.columns, TILES.depth)
                total = _add_product(total, x, y, TILES, PRECISION)

    if TILES.swap:
        total = total.T
    down = tl.arange(0, TILES.rows)[:, None]
    across = tl.arange(0, TILES.columns)[None, :]
    tile_ptr = out_ptr + offsets(OUT, panel_index(OUT, matrix * SUMMED, slot), top + down, left + across)
    mask = inside(OUT, row + down, column + across)
    if OUT.sparse:
        tl.store(tile_ptr, poisoned(tl.where(mask, total, 0.0), overflow_ptr, matrix))
    else:
        tl.store(tile_ptr, poisoned(total, overflow_ptr, matrix), mask=mask)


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
        a_slot = line_slot(a_lines, A, batch, a_place + _lowest_bit(a_bits))
        b_slot = line_slot(b_lines, B, batch, b_place + _lowest_bit(b_bits))
        for step in range(tl.sum(a_hits) * STEPS):
            a_at = a_place + _lowest_bit(a_bits)
            k = step % STEPS * TILES.depth
            if A.ragged_columns:
                k += line_column(a_lines, A, batch, a_at) * A.block_columns
            a_panel = panel_index(A, batch, a_slot)
            b_panel = panel_index(B, batch, b_slot)
            x = load_tile(a, A, a_panel, row, k, TILES.rows, TILES.depth)
            y = load_tile(b, B, b_panel, column, k, TILES.columns, TILES.depth)
            total = _add_product(total, x, y, TILES, PRECISION)
            is_done = tl.where(step % STEPS == STEPS - 1, 1, 0)
            a_bits &= a_bits - is_done
            b_bits &= b_bits - is_done
            a_slot = line_slot(a_lines, A, batch, a_place + _lowest_bit(a_bits))
            b_slot = line_slot(b_lines, B, batch, b_place + _lowest_bit(b_bits))
        a_last = line_column(a_lines, A, batch, tl.minimum(a_place + WINDOW, a_end) - 1)
        b_last = line_column(b_lines, B, batch, tl.minimum(b_place + WINDOW, b_end) - 1)
        a_place += tl.where(a_last <= b_last, WINDOW, 0)
        b_place += tl.where(b_last <= a_last, WINDOW, 0)
    return total


@triton.jit
def _lowest_bit(bits: tl.tensor) -> tl.tensor:
    """The position of the lowest set bit, or 0 if there is none: the exponent of that bit as a float."""
    exponent = (bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
    return tl.maximum(exponent - 127, 0)


@triton.jit
def sample_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out_coordinates: tl.tuple,
    groups_ptr: tl.tensor,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    TILES: tl.constexpr,
    SUMMED: tl.constexpr,
    MATRICES: tl.constexpr,
    GROUPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Stored blocks of a product of dense matrices. One program computes a group of them."""
    PARTS: tl.constexpr = TILES.parts
    MEMBERS: tl.constexpr = max(TILES.columns // OUT.block_columns, 1)
    DOWN: tl.constexpr = OUT.block_rows // TILES.rows
    ACROSS: tl.constexpr = max(OUT.block_columns // TILES.columns, 1)
    program = tl.program_id(0)
    top = program // ACROSS % DOWN * TILES.rows
    left = program % ACROSS * TILES.columns
    group = program // (DOWN * ACROSS) % GROUPS
    matrix = program // (DOWN * ACROSS * GROUPS) % MATRICES
    split = program // (DOWN * ACROSS * GROUPS * MATRICES)
    origin = matrix * SUMMED

    first = group
    if groups_ptr is not None:
        first = tl.load(table_of(groups_ptr, OUT, origin, GROUPS) + group)
    is_group = (first >= 0) & (first < OUT.capacity)
    first = tl.where(is_group, first, 0)
    row, column, is_used = slot_corner(out_coordinates, OUT, origin, first)

    across = tl.arange(0, TILES.columns)
    members = ()
    for part in tl.static_range(PARTS):
        slots = first + part
        if MEMBERS > 1:
            slots += across // OUT.block_columns
        its_row, its_column, its_use = slot_corner(out_coordinates, OUT, origin, tl.minimum(slots, OUT.capacity - 1))
        is_member = is_group & (slots < OUT.capacity) & (its_row == row) & (its_use == is_used)
        members = members + ((slots, its_column + left, is_member),)
    row += top
    within = left + across % OUT.block_columns

    STEPS: tl.constexpr = (A.columns + TILES.depth - 1) // TILES.depth
    SHARE: tl.constexpr = (SUMMED * STEPS + TILES.splits - 1) // TILES.splits
    begin = split * SHARE
    end = tl.where(is_group & is_used, tl.minimum(begin + SHARE, SUMMED * STEPS), begin)
    totals = ()
    for _ in tl.static_range(PARTS):
        totals = totals + (_zeros(TILES),)
    for step in range(begin, end):
        batch = origin
        k = step * TILES.depth
        if SUMMED > 1:
            batch += step // STEPS
            k = step % STEPS * TILES.depth
        x = load_tile(a, A, panel_index(A, batch, 0), row, k, TILES.rows, TILES.depth)
        b_panel = panel_index(B, batch, 0)
        new = ()
        for part in tl.static_range(PARTS):
            if MEMBERS > 1:
                columns = (members[part][1] + within)[:, None]
                ks = k + tl.arange(0, TILES.depth)[None, :]
                y_ptr = b + offsets(B, b_panel, columns, ks)
                y = tl.load(y_ptr, mask=members[part][2][:, None] & inside(B, columns, ks), other=0.0)
            else:
                y = load_tile(b, B, b_panel, members[part][1], k, TILES.columns, TILES.depth)
            new = new + (_add_product(totals[part], x, y, TILES, PRECISION),)
        totals = new

    down = tl.arange(0, TILES.rows)[:, None]
    for part in tl.static_range(PARTS):
        total = totals[part]
        if TILES.swap:
            total = total.T
        slots, its_column, is_member = members[part]
        total = tl.where(inside(OUT, row + down, (its_column + across % OUT.block_columns)[None, :]), total, 0.0)
        panels = (split * MATRICES + batch_index(origin, OUT.data_map)) * OUT.capacity + slots + across * 0
        tile_ptr = out_ptr + offsets(OUT, panels[None, :], top + down, within[None, :])
        tl.store(tile_ptr, poisoned(total, overflow_ptr, matrix), mask=(is_member & (across >= 0))[None, :])


@triton.jit
def _zeros(TILES: tl.constexpr) -> tl.tensor:
    if TILES.swap:
        total = tl.zeros((TILES.columns, TILES.rows), tl.float32)
    else:
        total = tl.zeros((TILES.rows, TILES.columns), tl.float32)
    return total


@triton.jit
def _add_product(total: tl.tensor, x: tl.tensor, y: tl.tensor, TILES: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    if TILES.swap:
        total = tl.dot(y, x.T, total, input_precision=PRECISION)
    else:
        total = tl.dot(x, y.T, total, input_precision=PRECISION)
    return total
