"""Copies of blocks through a table. They do no arithmetic, so they keep every bit."""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    batch_index,
    clamp,
    in_bounds,
    indices_of,
    nan_if_overflowed,
    offsets,
    panel_index,
    slot_corner,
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
    """Fills a sparse matrix from a dense one, or from the slots of a sparse one that a table names.

    One program writes a `rows` x `columns` tile of `depth` slots in a row, so that small blocks still
    keep enough bytes in flight. A transposed source is turned in shared memory, by the compiler.
    """
    DOWN: tl.constexpr = OUT.block_rows // CONFIG.block_m
    ACROSS: tl.constexpr = OUT.block_columns // CONFIG.block_n
    RUNS: tl.constexpr = (OUT.capacity + CONFIG.block_slots - 1) // CONFIG.block_slots
    program = tl.program_id(0)
    batch = program // (DOWN * ACROSS * RUNS)
    down = program // ACROSS % DOWN * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[None, :, None]
    across = program % ACROSS * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, None, :]
    slots = program // (DOWN * ACROSS) % RUNS * CONFIG.block_slots + tl.arange(0, CONFIG.block_slots)[:, None, None]
    exists = slots < OUT.capacity
    slots = tl.minimum(slots, OUT.capacity - 1)

    row, column, is_used = slot_corner(out_coordinates, OUT, batch, slots)
    if SOURCE.sparse:
        origins = clamp(
            tl.load(indices_of(source_slots_ptr, SOURCE, batch, SOURCE.capacity) + slots), SOURCE.capacity - 1
        )
        tile_ptr = source_ptr + offsets(SOURCE, panel_index(SOURCE, batch, origins), down, across)
    else:
        tile_ptr = source_ptr + offsets(SOURCE, panel_index(SOURCE, batch, 0), row + down, column + across)
    tile = tl.load(tile_ptr, mask=exists & is_used & in_bounds(OUT, row + down, column + across), other=0)
    tile = nan_if_overflowed(tile, overflow_ptr, batch)
    tl.store(out_ptr + offsets(OUT, panel_index(OUT, batch, slots), down, across), tile, mask=exists)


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
    """Writes each entry of a dense matrix once. One program writes a `rows` x `columns` tile.

    The tile lies in one block row and may span several blocks, so that writes are long. For a
    gradient it is the sum over `SUMMED` batch numbers in a row.
    """
    DOWN: tl.constexpr = (OUT.rows + CONFIG.block_m - 1) // CONFIG.block_m
    ACROSS: tl.constexpr = (OUT.columns + CONFIG.block_n - 1) // CONFIG.block_n
    program = tl.program_id(0)
    matrix = program // (DOWN * ACROSS)
    row = program // ACROSS % DOWN * CONFIG.block_m
    columns = program % ACROSS * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, :]
    rows = row + tl.arange(0, CONFIG.block_m)[:, None]

    origin = matrix * SUMMED
    fill = tl.load(fill_ptr + batch_index(origin, FILL.data_map))
    tile = _read_dense(blocks_ptr, slot_grid_ptr, fill, origin, row, columns, X, CONFIG)
    if SUMMED > 1:
        tile = to_accumulator(tile)
        for term in range(1, SUMMED):
            tile += _read_dense(blocks_ptr, slot_grid_ptr, fill, origin + term, row, columns, X, CONFIG).to(tile.dtype)
    tile_ptr = out_ptr + offsets(OUT, matrix, rows, columns)
    tl.store(tile_ptr, nan_if_overflowed(tile, overflow_ptr, matrix), mask=in_bounds(OUT, rows, columns))


@triton.jit
def _read_dense(
    blocks_ptr: tl.tensor,
    slot_grid_ptr: tl.tensor,
    fill: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    line_ptr = indices_of(slot_grid_ptr, X, batch, X.grid_rows * X.grid_columns)
    line_ptr += (row // X.block_rows).to(tl.int64) * X.grid_columns
    slots = tl.load(line_ptr + tl.minimum(columns // X.block_columns, X.grid_columns - 1))
    down = row % X.block_rows + tl.arange(0, CONFIG.block_m)[:, None]
    tile_ptr = blocks_ptr + offsets(X, panel_index(X, batch, slots), down, columns % X.block_columns)
    return tl.load(tile_ptr, mask=(slots >= 0) & (slots < X.capacity), other=fill)
