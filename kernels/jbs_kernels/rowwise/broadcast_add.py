"""The sum or difference of two terms at the stored entries. A term is on the result's layout, or dense.

One program writes a `rows` x `columns` tile of `depth` slots in a row.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    in_bounds,
    nan_if_overflowed,
    offsets,
    panel_index,
    scheduled_work,
    slot_corner,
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
    ACROSS: tl.constexpr = OUT.block_columns // CONFIG.block_n
    PER_RUN: tl.constexpr = OUT.block_rows // CONFIG.block_m * ACROSS
    batch, job = scheduled_work(
        tl.program_id(0), SCHEDULE, (OUT.capacity + CONFIG.block_slots - 1) // CONFIG.block_slots * PER_RUN
    )
    down = job % PER_RUN // ACROSS * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[None, :, None]
    across = job % ACROSS * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, None, :]
    slots = job // PER_RUN * CONFIG.block_slots + tl.arange(0, CONFIG.block_slots)[:, None, None]
    exists = slots < OUT.capacity
    slots = tl.minimum(slots, OUT.capacity - 1)
    row, column, is_used = slot_corner(coordinates, OUT, batch, slots)

    place = (slots, down, across, row + down, column + across)
    a, b = _term(a_ptr, A, batch, place), _term(b_ptr, B, batch, place)
    tile = tl.where(is_used & in_bounds(OUT, row + down, column + across), a - b if SUBTRACTS else a + b, 0)
    tile_ptr = out_ptr + offsets(OUT, panel_index(OUT, batch, slots), down, across)
    tl.store(tile_ptr, nan_if_overflowed(tile, overflow_ptr, batch), mask=exists)


@triton.jit
def _term(x_ptr: tl.tensor, X: tl.constexpr, batch: tl.tensor, place: tl.tuple) -> tl.tensor:
    slots, down, across, rows, columns = place
    if X.sparse:
        values = tl.load(x_ptr + offsets(X, panel_index(X, batch, slots), down, across))
    else:
        if X.rows == 1:
            rows = slots * 0
        if X.columns == 1:
            columns = slots * 0
        at = offsets(X, panel_index(X, batch, 0), rows, columns)
        values = tl.load(x_ptr + at, mask=in_bounds(X, rows, columns), other=0)
    return to_accumulator(values)
