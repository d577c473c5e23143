"""Elementwise addition or subtraction with broadcasting, computed only at the stored entries of a layout."""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    block_origin,
    in_bounds,
    nan_if_overflowed,
    offsets,
    panel_index,
    scheduled_work,
    to_accumulator,
)


@triton.jit
def broadcast_add_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    coordinates: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    SUBTRACTS: tl.constexpr,
    SCHEDULE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes `a + b` or `a - b`. Each operand is either on the result's layout, or dense.

    One program writes the same `block_m` x `block_n` tile of `block_slots` consecutive blocks.
    """
    TILES_N: tl.constexpr = OUT.block_columns // CONFIG.block_n
    TILES_PER_BLOCK: tl.constexpr = OUT.block_rows // CONFIG.block_m * TILES_N
    batch, work_index = scheduled_work(
        tl.program_id(0), SCHEDULE, (OUT.capacity + CONFIG.block_slots - 1) // CONFIG.block_slots * TILES_PER_BLOCK
    )
    # The tile is [block_slots, block_m, block_n]. `offs_m` and `offs_n` are rows and columns within a block.
    offs_m = work_index % TILES_PER_BLOCK // TILES_N * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[None, :, None]
    offs_n = work_index % TILES_N * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, None, :]
    slots = work_index // TILES_PER_BLOCK * CONFIG.block_slots + tl.arange(0, CONFIG.block_slots)[:, None, None]
    exists = slots < OUT.capacity
    slots = tl.minimum(slots, OUT.capacity - 1)
    row, column, is_used = block_origin(coordinates, OUT, batch, slots)

    coords = (slots, offs_m, offs_n, row + offs_m, column + offs_n)
    a, b = _load_operand(a_ptr, A, batch, coords), _load_operand(b_ptr, B, batch, coords)
    tile = tl.where(is_used & in_bounds(OUT, row + offs_m, column + offs_n), a - b if SUBTRACTS else a + b, 0)
    tile_ptr = out_ptr + offsets(OUT, panel_index(OUT, batch, slots), offs_m, offs_n)
    tl.store(tile_ptr, nan_if_overflowed(tile, overflow_ptr, batch), mask=exists)


@triton.jit
def _load_operand(x_ptr: tl.tensor, X: tl.constexpr, batch: tl.tensor, coords: tl.tuple) -> tl.tensor:
    """Loads an operand's values for the tile, in the accumulator's dtype. A dense axis of size 1 broadcasts."""
    slots, offs_m, offs_n, rows, columns = coords
    if X.sparse:
        values = tl.load(x_ptr + offsets(X, panel_index(X, batch, slots), offs_m, offs_n))
    else:
        if X.rows == 1:
            rows = slots * 0
        if X.columns == 1:
            columns = slots * 0
        x_offsets = offsets(X, panel_index(X, batch, 0), rows, columns)
        values = tl.load(x_ptr + x_offsets, mask=in_bounds(X, rows, columns), other=0)
    return to_accumulator(values)
