"""Block gather kernels: dense to block-sparse, block-sparse to dense, and block-sparse transpose.

A copy does no arithmetic, so it keeps every bit of its values.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    batch_index,
    block_origin,
    clamp,
    in_bounds,
    indices_of,
    nan_if_overflowed,
    offsets,
    panel_index,
    to_accumulator,
)


@triton.jit
def to_blocks_kernel(
    source_ptr: tl.tensor,
    source_slots_ptr: tl.tensor,
    out_coordinates: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SOURCE: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Gathers the blocks of `OUT` from a dense matrix or, for a transpose, from a block-sparse one.

    For a sparse source, `source_slots_ptr` holds the source's slot for each slot of the result. The compiler transposes
    the tiles of a transposed source through shared memory.

    One program writes the same `block_m` x `block_n` tile of `block_slots` consecutive blocks, so that small blocks
    still keep enough bytes in flight.
    """
    TILES_M: tl.constexpr = OUT.block_rows // CONFIG.block_m
    TILES_N: tl.constexpr = OUT.block_columns // CONFIG.block_n
    SLOT_GROUPS: tl.constexpr = (OUT.capacity + CONFIG.block_slots - 1) // CONFIG.block_slots
    program = tl.program_id(0)
    batch = program // (TILES_M * TILES_N * SLOT_GROUPS)
    # The tile is [block_slots, block_m, block_n]. `offs_m` and `offs_n` are rows and columns within a block.
    offs_m = program // TILES_N % TILES_M * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[None, :, None]
    offs_n = program % TILES_N * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, None, :]
    slots = (
        program // (TILES_M * TILES_N) % SLOT_GROUPS * CONFIG.block_slots
        + tl.arange(0, CONFIG.block_slots)[:, None, None]
    )
    exists = slots < OUT.capacity
    slots = tl.minimum(slots, OUT.capacity - 1)

    row, column, is_used = block_origin(out_coordinates, OUT, batch, slots)
    if SOURCE.sparse:
        source_slots = clamp(
            tl.load(indices_of(source_slots_ptr, SOURCE, batch, SOURCE.capacity) + slots), SOURCE.capacity - 1
        )
        tile_ptr = source_ptr + offsets(SOURCE, panel_index(SOURCE, batch, source_slots), offs_m, offs_n)
    else:
        tile_ptr = source_ptr + offsets(SOURCE, panel_index(SOURCE, batch, 0), row + offs_m, column + offs_n)
    tile = tl.load(tile_ptr, mask=exists & is_used & in_bounds(OUT, row + offs_m, column + offs_n), other=0)
    tile = nan_if_overflowed(tile, overflow_ptr, batch)
    tl.store(out_ptr + offsets(OUT, panel_index(OUT, batch, slots), offs_m, offs_n), tile, mask=exists)


@triton.jit
def to_dense_kernel(
    blocks_ptr: tl.tensor,
    slot_grid_ptr: tl.tensor,
    fill_ptr: tl.tensor,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    FILL: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    """Expands a block-sparse matrix to a dense one, with the fill value in the absent blocks.

    One program writes a `block_m` x `block_n` tile, so each entry is written once. The tile lies in one block row and
    may span several blocks, which keeps the stores long. In a gradient, the tile is the sum over `SUMMED` consecutive
    batch indices.
    """
    TILES_M: tl.constexpr = (OUT.rows + CONFIG.block_m - 1) // CONFIG.block_m
    TILES_N: tl.constexpr = (OUT.columns + CONFIG.block_n - 1) // CONFIG.block_n
    program = tl.program_id(0)
    matrix = program // (TILES_M * TILES_N)
    row = program // TILES_N % TILES_M * CONFIG.block_m
    columns = program % TILES_N * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, :]
    rows = row + tl.arange(0, CONFIG.block_m)[:, None]

    first_batch = matrix * SUMMED
    fill = tl.load(fill_ptr + batch_index(first_batch, FILL.data_map))
    tile = _load_dense_tile(blocks_ptr, slot_grid_ptr, fill, first_batch, row, columns, X, CONFIG)
    if SUMMED > 1:
        tile = to_accumulator(tile)
        for summand in range(1, SUMMED):
            tile += _load_dense_tile(
                blocks_ptr, slot_grid_ptr, fill, first_batch + summand, row, columns, X, CONFIG
            ).to(tile.dtype)
    tile_ptr = out_ptr + offsets(OUT, matrix, rows, columns)
    tl.store(tile_ptr, nan_if_overflowed(tile, overflow_ptr, matrix), mask=in_bounds(OUT, rows, columns))


@triton.jit
def _load_dense_tile(
    blocks_ptr: tl.tensor,
    slot_grid_ptr: tl.tensor,
    fill: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Loads the `[block_m, block_n]` tile that starts at `row`, finding each column's block in the slot grid."""
    grid_row_ptr = indices_of(slot_grid_ptr, X, batch, X.grid_rows * X.grid_columns)
    grid_row_ptr += (row // X.block_rows).to(tl.int64) * X.grid_columns
    slots = tl.load(grid_row_ptr + tl.minimum(columns // X.block_columns, X.grid_columns - 1))
    offs_m = row % X.block_rows + tl.arange(0, CONFIG.block_m)[:, None]
    tile_ptr = blocks_ptr + offsets(X, panel_index(X, batch, slots), offs_m, columns % X.block_columns)
    return tl.load(tile_ptr, mask=(slots >= 0) & (slots < X.capacity), other=fill)
