"""Moves blocks between whole matrices and their parts: tile, repeat, split, merge, relayout and their gradients.

One program fills `depth` tiles of `rows` x `columns`, in the order of the result's slots, and reads each from where a
slot_map says. A tile is as large as what lies together on both sides, so that it takes one look-up and wide loads.
Only along an axis where the two sides' blocks do not line up is there a look-up for each row or column.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    batch_index,
    in_bounds,
    look_up_slot,
    nan_if_overflowed,
    offsets,
    panel_index,
    scheduled_work,
    slot_corner,
    to_accumulator,
)


@triton.jit
def rearrange_kernel(
    source_ptr: tl.tensor,
    slot_map: tl.tuple,
    out_coordinates: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SOURCE: tl.constexpr,
    OUT: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    MERGES: tl.constexpr,
    SCHEDULE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    WIDE: tl.constexpr = OUT.block_columns // CONFIG.block_n
    PER_BLOCK: tl.constexpr = OUT.block_rows // CONFIG.block_m * WIDE
    # Neighbouring programs take the same place in `band` stretches of the slots, which may be copies of each other.
    STRETCH: tl.constexpr = (OUT.capacity * PER_BLOCK + CONFIG.tiles_per_program * CONFIG.swizzle - 1) // (
        CONFIG.tiles_per_program * CONFIG.swizzle
    )
    matrix, job = scheduled_work(tl.program_id(0), SCHEDULE, STRETCH * CONFIG.swizzle)
    tiles = (job % CONFIG.swizzle * STRETCH + job // CONFIG.swizzle) * CONFIG.tiles_per_program + tl.arange(
        0, CONFIG.tiles_per_program
    )[:, None, None]
    exists = tiles < OUT.capacity * PER_BLOCK
    slots = tl.minimum(tiles // PER_BLOCK, OUT.capacity - 1)
    top = tiles % PER_BLOCK // WIDE * CONFIG.block_m
    left = tiles % WIDE * CONFIG.block_n
    down = tl.arange(0, CONFIG.block_m)[None, :, None]
    across = tl.arange(0, CONFIG.block_n)[None, None, :]

    first = matrix * SCHEDULE.terms
    row, column, is_used = slot_corner(out_coordinates, OUT, first, slots)
    wanted = exists & is_used & in_bounds(OUT, row + top + down, column + left + across)
    place = (row + top, column + left, down, across)
    tile = _read(source_ptr, slot_map, first, place, wanted, SOURCE, DOWN, ACROSS, MERGES)
    PARTS: tl.constexpr = DOWN.cut.parts * ACROSS.cut.parts if MERGES else 1
    if SCHEDULE.terms > PARTS:
        tile = to_accumulator(tile)
        for term in range(PARTS, SCHEDULE.terms, PARTS):
            tile += to_accumulator(
                _read(source_ptr, slot_map, first + term, place, wanted, SOURCE, DOWN, ACROSS, MERGES)
            )
    tile_ptr = out_ptr + offsets(OUT, panel_index(OUT, first, slots), top + down, left + across)
    tl.store(tile_ptr, nan_if_overflowed(tile, overflow_ptr, matrix), mask=exists)


@triton.jit
def _read(
    source_ptr: tl.tensor,
    slot_map: tl.tuple,
    batch: tl.tensor,
    place: tl.tuple,
    wanted: tl.tensor,
    SOURCE: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    MERGES: tl.constexpr,
) -> tl.tensor:
    row_part, row, down = _origin(batch, place[0], place[2], SOURCE.block_rows, DOWN, MERGES)
    column_part, column, across = _origin(batch, place[1], place[3], SOURCE.block_columns, ACROSS, MERGES)
    batch = batch + row_part * ACROSS.cut.parts + column_part
    slots = look_up_slot(slot_map, SOURCE, batch, row, column)
    tile_ptr = source_ptr + offsets(SOURCE, panel_index(SOURCE, batch, slots), down, across)
    return tl.load(tile_ptr, mask=wanted & (slots >= 0), other=0)


@triton.jit
def _origin(
    batch: tl.tensor, start: tl.tensor, steps: tl.tensor, BLOCK: tl.constexpr, WAY: tl.constexpr, MERGES: tl.constexpr
) -> tl.tuple:
    """Along one axis: the source's part, the entry to look up, and each entry's place in its block."""
    CUT: tl.constexpr = WAY.cut
    at = start if WAY.one_block else start + steps
    part = 0
    if CUT.interleaved:
        at = at // CUT.parts if MERGES else at * CUT.parts + batch_index(batch, WAY.part_map)
    elif not MERGES:
        at += batch_index(batch, WAY.part_map) * CUT.length
    elif CUT.parts > 1:
        part = tl.minimum(at // CUT.length, CUT.parts - 1)
        at %= CUT.length
    if not WAY.one_block:
        within = at & (BLOCK - 1)
    elif CUT.interleaved:
        within = (start + steps) // CUT.parts & (BLOCK - 1)
    else:  # Written as a multiple, which tells the compiler that loads are aligned.
        within = (at & (BLOCK - 1)) // steps.numel * steps.numel + steps
    return part, at, within
