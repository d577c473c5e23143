"""A block gather kernel for tile, repeat, split, merge, relayout and their gradients.

Each of these copies between whole matrices and their parts. A tile is as large as the rectangles that are contiguous in
both the source and the result, so that it needs only one slot lookup and can use wide loads. Only along an axis where
their blocks do not line up does each row or column need a lookup of its own.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    batch_index,
    block_origin,
    in_bounds,
    look_up_slot,
    nan_if_overflowed,
    offsets,
    panel_index,
    scheduled_work,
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
    ROW_AXIS: tl.constexpr,
    COLUMN_AXIS: tl.constexpr,
    MERGES: tl.constexpr,
    SCHEDULE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Fills the blocks of `OUT` from `SOURCE`. With `MERGES` the source holds the parts, and otherwise the result does.

    One program writes `tiles_per_program` tiles of `block_m` x `block_n`, in the order of the result's slots, and finds
    the source of each in the slot map. In a gradient, it sums the copies of each entry.
    """
    TILES_N: tl.constexpr = OUT.block_columns // CONFIG.block_n
    TILES_PER_BLOCK: tl.constexpr = OUT.block_rows // CONFIG.block_m * TILES_N
    # L2 swizzle: the result's tiles are divided into `swizzle` ranges, which may be copies of one source. Neighbouring
    # programs take the same position in each range, so that they read the same data.
    PROGRAMS_PER_RANGE: tl.constexpr = (
        OUT.capacity * TILES_PER_BLOCK + CONFIG.tiles_per_program * CONFIG.swizzle - 1
    ) // (CONFIG.tiles_per_program * CONFIG.swizzle)
    matrix, work_index = scheduled_work(tl.program_id(0), SCHEDULE, PROGRAMS_PER_RANGE * CONFIG.swizzle)
    tiles = (
        work_index % CONFIG.swizzle * PROGRAMS_PER_RANGE + work_index // CONFIG.swizzle
    ) * CONFIG.tiles_per_program + tl.arange(0, CONFIG.tiles_per_program)[:, None, None]
    exists = tiles < OUT.capacity * TILES_PER_BLOCK
    slots = tl.minimum(tiles // TILES_PER_BLOCK, OUT.capacity - 1)
    top = tiles % TILES_PER_BLOCK // TILES_N * CONFIG.block_m
    left = tiles % TILES_N * CONFIG.block_n
    # The tiles are [tiles_per_program, block_m, block_n], and start at (`top`, `left`) within their blocks.
    offs_m = tl.arange(0, CONFIG.block_m)[None, :, None]
    offs_n = tl.arange(0, CONFIG.block_n)[None, None, :]

    first_batch = matrix * SCHEDULE.summed
    row, column, is_used = block_origin(out_coordinates, OUT, first_batch, slots)
    is_valid = exists & is_used & in_bounds(OUT, row + top + offs_m, column + left + offs_n)
    coords = (row + top, column + left, offs_m, offs_n)
    tile = _load_tiles(source_ptr, slot_map, first_batch, coords, is_valid, SOURCE, ROW_AXIS, COLUMN_AXIS, MERGES)
    PARTS: tl.constexpr = ROW_AXIS.partition.parts * COLUMN_AXIS.partition.parts if MERGES else 1
    if SCHEDULE.summed > PARTS:
        tile = to_accumulator(tile)
        for summand in range(PARTS, SCHEDULE.summed, PARTS):
            tile += to_accumulator(
                _load_tiles(
                    source_ptr, slot_map, first_batch + summand, coords, is_valid, SOURCE, ROW_AXIS, COLUMN_AXIS, MERGES
                )
            )
    tile_ptr = out_ptr + offsets(OUT, panel_index(OUT, first_batch, slots), top + offs_m, left + offs_n)
    tl.store(tile_ptr, nan_if_overflowed(tile, overflow_ptr, matrix), mask=exists)


@triton.jit
def _load_tiles(
    source_ptr: tl.tensor,
    slot_map: tl.tuple,
    batch: tl.tensor,
    coords: tl.tuple,
    is_valid: tl.tensor,
    SOURCE: tl.constexpr,
    ROW_AXIS: tl.constexpr,
    COLUMN_AXIS: tl.constexpr,
    MERGES: tl.constexpr,
) -> tl.tensor:
    """Loads the source's entries for the tiles of the result, with zeros where the source has no block.

    `coords` holds each tile's first row and first column in the result, then the row and column offsets in a tile.
    """
    row_part, row, offs_m = _source_position(batch, coords[0], coords[2], SOURCE.block_rows, ROW_AXIS, MERGES)
    column_part, column, offs_n = _source_position(
        batch, coords[1], coords[3], SOURCE.block_columns, COLUMN_AXIS, MERGES
    )
    batch = batch + row_part * COLUMN_AXIS.partition.parts + column_part
    slots = look_up_slot(slot_map, SOURCE, batch, row, column)
    tile_ptr = source_ptr + offsets(SOURCE, panel_index(SOURCE, batch, slots), offs_m, offs_n)
    return tl.load(tile_ptr, mask=is_valid & (slots >= 0), other=0)


@triton.jit
def _source_position(
    batch: tl.tensor, start: tl.tensor, steps: tl.tensor, BLOCK: tl.constexpr, AXIS: tl.constexpr, MERGES: tl.constexpr
) -> tl.tuple:
    """Maps the result's rows or columns `start + steps` to the source's, along one axis.

    Returns the source's part, the row or column whose block must be looked up, and each entry's offset in that block.
    """
    PARTITION: tl.constexpr = AXIS.partition
    position = start if AXIS.one_block else start + steps
    part = 0
    if PARTITION.interleaved:
        position = (
            position // PARTITION.parts if MERGES else position * PARTITION.parts + batch_index(batch, AXIS.part_map)
        )
    elif not MERGES:
        position += batch_index(batch, AXIS.part_map) * PARTITION.length
    elif PARTITION.parts > 1:
        part = tl.minimum(position // PARTITION.length, PARTITION.parts - 1)
        position %= PARTITION.length
    if not AXIS.one_block:
        in_block = position & (BLOCK - 1)
    elif PARTITION.interleaved:
        in_block = (start + steps) // PARTITION.parts & (BLOCK - 1)
    else:  # Writing the start as a multiple of the tile size tells the compiler that the loads are aligned.
        in_block = (position & (BLOCK - 1)) // steps.numel * steps.numel + steps
    return part, position, in_block
