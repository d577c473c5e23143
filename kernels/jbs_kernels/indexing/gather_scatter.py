"""Gather and deterministic scatter of single entries, as in `take_along_axis` and its gradient.

`TARGET` is the array that the indices point into: the source of a gather, or the result of a scatter. An index selects
either a column within a row, or a matrix along a batch axis. To select rows, the launcher passes every matrix
transposed. `TARGET` has batch indices of its own, which `AXIS` derives from those of the launch.

A scatter line is the set of entries that differ only along the axis. Only entries of one line can collide, so each line
belongs to one thread, which writes its entries in order. A thread's writes to one address take effect in program order,
atomic or not. Sums therefore have a fixed order, and without sums the last value wins.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    batch_index,
    block_origin,
    clamp,
    csr_column,
    csr_row_range,
    csr_slot,
    in_bounds,
    indices_of,
    look_up_slot,
    nan_if_overflowed,
    offsets,
    panel_index,
    scheduled_work,
    to_accumulator,
)


@triton.jit
def wrap_index(index: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Wraps negative indices. Returns the index, or 0 if it is out of range, and whether it is in range."""
    index = tl.where(index < 0, index + SIZE, index)
    in_range = (index >= 0) & (index < SIZE)
    return tl.where(in_range, index, 0), in_range


@triton.jit
def resolve_index(
    index: tl.tensor,
    slot_map: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    TARGET: tl.constexpr,
    AXIS: tl.constexpr,
) -> tl.tuple:
    """Resolves the index that is stored at `(row, column)` to an entry of `TARGET`.

    Returns that entry's offset in memory, whether the index is in range, and whether the entry's block is stored.
    """
    index, in_range = wrap_index(index, AXIS.size)
    matrix = batch_index(batch, AXIS.data_map)
    layout_matrix = batch_index(batch, AXIS.table_map)
    if AXIS.across_batch:
        matrix = matrix + index * AXIS.data_stride
        if AXIS.table_stride > 0:
            layout_matrix = layout_matrix + index * AXIS.table_stride
    else:
        column = index
    slot = look_up_slot(slot_map, TARGET, layout_matrix, row, column)
    offset = offsets(
        TARGET, matrix * TARGET.capacity + slot, row & (TARGET.block_rows - 1), column & (TARGET.block_columns - 1)
    )
    return offset, in_range, in_range & (slot >= 0)


@triton.jit
def gather_kernel(
    source_ptr: tl.tensor,
    slot_map: tl.tuple,
    index_ptr: tl.tensor,
    coordinates: tl.tuple,
    order_ptr: tl.tensor,
    fill_ptr: tl.tensor,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TARGET: tl.constexpr,
    INDEX: tl.constexpr,
    OUT: tl.constexpr,
    AXIS: tl.constexpr,
    SCHEDULE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Gathers the source's entry for each stored index. In a gradient, it also sums over broadcast batch axes.

    One program fills the same `block_m` x `block_n` tile of `block_slots` blocks that are consecutive in CSR order. The
    tile has few rows, so that the source rows which it reads stay in cache. For a transposed index, `order_ptr` lists
    the slots in that order.
    """
    TILES_N: tl.constexpr = OUT.block_columns // CONFIG.block_n
    TILES_PER_BLOCK: tl.constexpr = OUT.block_rows // CONFIG.block_m * TILES_N
    SLOT_GROUPS: tl.constexpr = (OUT.capacity + CONFIG.block_slots - 1) // CONFIG.block_slots
    matrix, work_index = scheduled_work(tl.program_id(0), SCHEDULE, SLOT_GROUPS * TILES_PER_BLOCK)
    first_batch = matrix * SCHEDULE.summed
    # The tile is [block_slots, block_m, block_n]. `offs_m` and `offs_n` are rows and columns within a block.
    offs_m = work_index % TILES_PER_BLOCK // TILES_N * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[None, :, None]
    offs_n = work_index % TILES_N * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, None, :]
    slots = work_index // TILES_PER_BLOCK * CONFIG.block_slots + tl.arange(0, CONFIG.block_slots)[:, None, None]
    exists = slots < OUT.capacity
    slots = tl.minimum(slots, OUT.capacity - 1)
    if order_ptr is not None:
        slots = clamp(tl.load(indices_of(order_ptr, OUT, first_batch, OUT.capacity) + slots), OUT.capacity - 1)
    row, column, is_used = block_origin(coordinates, OUT, first_batch, slots)
    coords = (
        slots,
        offs_m,
        offs_n,
        row + offs_m,
        column + offs_n,
        is_used & in_bounds(OUT, row + offs_m, column + offs_n),
    )

    fill = tl.load(fill_ptr)
    tile = _gather_tile(source_ptr, slot_map, index_ptr, fill, first_batch, coords, TARGET, INDEX, AXIS)
    if SCHEDULE.summed > 1:
        tile = to_accumulator(tile)
        for summand in range(1, SCHEDULE.summed):
            tile += to_accumulator(
                _gather_tile(source_ptr, slot_map, index_ptr, fill, first_batch + summand, coords, TARGET, INDEX, AXIS)
            )
    tile_ptr = out_ptr + offsets(OUT, panel_index(OUT, first_batch, slots), offs_m, offs_n)
    tl.store(tile_ptr, nan_if_overflowed(tile, overflow_ptr, matrix), mask=exists)


@triton.jit
def _gather_tile(
    source_ptr: tl.tensor,
    slot_map: tl.tuple,
    index_ptr: tl.tensor,
    fill: tl.tensor,
    batch: tl.tensor,
    coords: tl.tuple,
    TARGET: tl.constexpr,
    INDEX: tl.constexpr,
    AXIS: tl.constexpr,
) -> tl.tensor:
    """Gathers one tile for one batch index. An absent block gives 0, and an index out of range gives `fill`."""
    slots, offs_m, offs_n, rows, columns, is_valid = coords
    index_ptr += offsets(INDEX, panel_index(INDEX, batch, slots), offs_m, offs_n)
    index = tl.load(index_ptr, eviction_policy="evict_first")
    offset, in_range, is_stored = resolve_index(index, slot_map, batch, rows, columns, TARGET, AXIS)
    values = tl.load(source_ptr + offset, mask=is_valid & is_stored, other=0)
    return tl.where(is_valid & ~in_range, fill, values)


@triton.jit
def scatter_rows_kernel(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    csr: tl.tuple,
    slot_map: tl.tuple,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    INDEX: tl.constexpr,
    TARGET: tl.constexpr,
    AXIS: tl.constexpr,
    SUMMED: tl.constexpr,
    ADDS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Scatters along rows into a zeroed result, with one thread for each row.

    One program takes `block_lines` rows. A thread loads `unroll` entries before it writes the first of them.
    """
    tl.static_assert(CONFIG.block_lines == 32 * CONFIG.num_warps, "each row needs one thread, and each thread one row")
    TILES_M: tl.constexpr = (X.rows + CONFIG.block_lines - 1) // CONFIG.block_lines
    STEPS_PER_BLOCK: tl.constexpr = X.block_columns // CONFIG.unroll
    UNROLL: tl.constexpr = CONFIG.unroll
    rows = tl.program_id(0) % TILES_M * CONFIG.block_lines + tl.arange(0, CONFIG.block_lines)
    offs_m = rows % X.block_rows
    for summand in range(SUMMED):
        batch = tl.program_id(0) // TILES_M * SUMMED + summand
        begin, end = csr_row_range(csr, X, batch, tl.minimum(rows, X.rows - 1) // X.block_rows)
        end = tl.where(rows < X.rows, tl.minimum(end, begin + X.grid_columns), begin)
        for step in range(tl.max(end - begin) * STEPS_PER_BLOCK):
            position = begin + step // STEPS_PER_BLOCK
            clamped = tl.minimum(position, X.capacity - 1)
            slot = csr_slot(csr, X, batch, clamped)
            block_offset = step % STEPS_PER_BLOCK * CONFIG.unroll
            column = csr_column(csr, X, batch, clamped) * X.block_columns + block_offset
            pending: tl.tuple = ()
            for i in tl.static_range(UNROLL):
                index = tl.load(index_ptr + offsets(INDEX, panel_index(INDEX, batch, slot), offs_m, block_offset + i))
                value = tl.load(x_ptr + offsets(X, panel_index(X, batch, slot), offs_m, block_offset + i))
                offset, _, is_stored = resolve_index(index, slot_map, batch, rows, column, TARGET, AXIS)
                pending = pending + ((offset, value, is_stored & (position < end) & (column + i < X.columns)),)
            for i in tl.static_range(UNROLL):
                _write(out_ptr, pending[i], ADDS)


@triton.jit
def scatter_batch_kernel(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    x_slot_map: tl.tuple,
    union_coordinates: tl.tuple,
    slot_map: tl.tuple,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    INDEX: tl.constexpr,
    UNION: tl.constexpr,
    TARGET: tl.constexpr,
    AXIS: tl.constexpr,
    SUMMED: tl.constexpr,
    ADDS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Scatters along a batch axis into a zeroed result, with one thread for each entry's position in the matrix.

    A thread loops over the `SUMMED` matrices whose entries can collide, and loads from `unroll` of them before it
    writes. `UNION` has the blocks that any of these matrices stores. One program takes `block_lines` entries of one
    such block.
    """
    tl.static_assert(
        CONFIG.block_lines == 32 * CONFIG.num_warps, "each entry needs one thread, and each thread one entry"
    )
    PROGRAMS_PER_BLOCK: tl.constexpr = X.panel_size // CONFIG.block_lines
    UNROLL: tl.constexpr = CONFIG.unroll
    program = tl.program_id(0)
    first_batch = program // (UNION.capacity * PROGRAMS_PER_BLOCK) * SUMMED
    row, column, is_used = block_origin(
        union_coordinates, UNION, first_batch, program // PROGRAMS_PER_BLOCK % UNION.capacity
    )
    entries = program % PROGRAMS_PER_BLOCK * CONFIG.block_lines + tl.arange(0, CONFIG.block_lines)
    offs_m = entries // X.block_columns
    offs_n = entries % X.block_columns
    is_valid = is_used & in_bounds(X, row + offs_m, column + offs_n)
    for summand in range(0, SUMMED, UNROLL):
        pending: tl.tuple = ()
        for i in tl.static_range(UNROLL):
            batch = first_batch + tl.minimum(summand + i, SUMMED - 1)
            slot = look_up_slot(x_slot_map, X, batch, row, column)
            is_written = is_valid & (slot >= 0) & (summand + i < SUMMED)
            index_entry_ptr = index_ptr + offsets(INDEX, panel_index(INDEX, batch, slot), offs_m, offs_n)
            index = tl.load(index_entry_ptr, mask=is_written, other=0, eviction_policy="evict_first")
            value_ptr = x_ptr + offsets(X, panel_index(X, batch, slot), offs_m, offs_n)
            value = tl.load(value_ptr, mask=is_written, other=0, eviction_policy="evict_first")
            offset, _, is_stored = resolve_index(index, slot_map, batch, row + offs_m, column + offs_n, TARGET, AXIS)
            pending = pending + ((offset, value, is_written & is_stored),)
        for i in tl.static_range(UNROLL):
            _write(out_ptr, pending[i], ADDS)


@triton.jit
def _write(out_ptr: tl.tensor, write: tl.tuple, ADDS: tl.constexpr) -> None:
    """Adds or stores one pending write, which is `(offset, value, mask)`."""
    offset, value, is_written = write
    if ADDS:  # No other thread touches this address. The atomic only avoids waiting for the old value.
        tl.atomic_add(out_ptr + offset, value.to(out_ptr.dtype.element_ty), mask=is_written, sem="relaxed")
    else:
        tl.store(out_ptr + offset, value, mask=is_written)
