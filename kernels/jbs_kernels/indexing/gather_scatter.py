"""Gathers and scatters of single entries.

An index points along a row of the matrix aimed at, `FAR`, or across a batch of such matrices. To point along columns,
every matrix is given transposed. `FAR` is numbered by its own matrices, which an `Aim` finds.

A fibre is the entries that differ only along the axis. They alone can meet in a scatter, so each fibre belongs to one
thread, which sends its entries in order. A thread's writes to one address take effect in the order of the program,
atomic or not. So sums have one order, and the last of several values stays.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    batch_index,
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
    slot_corner,
    to_accumulator,
)


@triton.jit
def wrapped(index: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """An index that counts from the start, or 0 if it is out of range; and whether it is in range."""
    index = tl.where(index < 0, index + SIZE, index)
    in_range = (index >= 0) & (index < SIZE)
    return tl.where(in_range, index, 0), in_range


@triton.jit
def aim(
    index: tl.tensor,
    slot_map: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    FAR: tl.constexpr,
    AIM: tl.constexpr,
) -> tl.tuple:
    """For the index at an entry: the offset that it points at, whether it is in range, and whether that is stored."""
    index, in_range = wrapped(index, AIM.size)
    matrix = batch_index(batch, AIM.data_map)
    table = batch_index(batch, AIM.table_map)
    if AIM.across_batch:
        matrix = matrix + index * AIM.data_stride
        if AIM.table_stride > 0:
            table = table + index * AIM.table_stride
    else:
        column = index
    slot = look_up_slot(slot_map, FAR, table, row, column)
    offset = offsets(FAR, matrix * FAR.capacity + slot, row & (FAR.block_rows - 1), column & (FAR.block_columns - 1))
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
    FAR: tl.constexpr,
    INDEX: tl.constexpr,
    OUT: tl.constexpr,
    AIM: tl.constexpr,
    SCHEDULE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """One program fills the same `rows` x `columns` of `depth` blocks that follow each other along a block row.

    The rows are few, so that what they point at stays in a cache. `order_ptr` lists the slots of a transposed index.
    """
    ACROSS: tl.constexpr = OUT.block_columns // CONFIG.block_n
    PER_RUN: tl.constexpr = OUT.block_rows // CONFIG.block_m * ACROSS
    RUNS: tl.constexpr = (OUT.capacity + CONFIG.block_slots - 1) // CONFIG.block_slots
    matrix, job = scheduled_work(tl.program_id(0), SCHEDULE, RUNS * PER_RUN)
    first = matrix * SCHEDULE.terms
    down = job % PER_RUN // ACROSS * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[None, :, None]
    across = job % ACROSS * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, None, :]
    slots = job // PER_RUN * CONFIG.block_slots + tl.arange(0, CONFIG.block_slots)[:, None, None]
    exists = slots < OUT.capacity
    slots = tl.minimum(slots, OUT.capacity - 1)
    if order_ptr is not None:
        slots = clamp(tl.load(indices_of(order_ptr, OUT, first, OUT.capacity) + slots), OUT.capacity - 1)
    row, column, is_used = slot_corner(coordinates, OUT, first, slots)
    place = (slots, down, across, row + down, column + across, is_used & in_bounds(OUT, row + down, column + across))

    fill = tl.load(fill_ptr)
    tile = _fetch(source_ptr, slot_map, index_ptr, fill, first, place, FAR, INDEX, AIM)
    if SCHEDULE.terms > 1:
        tile = to_accumulator(tile)
        for term in range(1, SCHEDULE.terms):
            tile += to_accumulator(_fetch(source_ptr, slot_map, index_ptr, fill, first + term, place, FAR, INDEX, AIM))
    tile_ptr = out_ptr + offsets(OUT, panel_index(OUT, first, slots), down, across)
    tl.store(tile_ptr, nan_if_overflowed(tile, overflow_ptr, matrix), mask=exists)


@triton.jit
def _fetch(
    source_ptr: tl.tensor,
    slot_map: tl.tuple,
    index_ptr: tl.tensor,
    fill: tl.tensor,
    batch: tl.tensor,
    place: tl.tuple,
    FAR: tl.constexpr,
    INDEX: tl.constexpr,
    AIM: tl.constexpr,
) -> tl.tensor:
    slots, down, across, rows, columns, is_real = place
    index_ptr += offsets(INDEX, panel_index(INDEX, batch, slots), down, across)
    index = tl.load(index_ptr, eviction_policy="evict_first")
    offset, in_range, is_stored = aim(index, slot_map, batch, rows, columns, FAR, AIM)
    values = tl.load(source_ptr + offset, mask=is_real & is_stored, other=0)
    return tl.where(is_real & ~in_range, fill, values)


@triton.jit
def scatter_rows_kernel(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    csr: tl.tuple,
    slot_map: tl.tuple,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    INDEX: tl.constexpr,
    FAR: tl.constexpr,
    AIM: tl.constexpr,
    TERMS: tl.constexpr,
    ADDS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Scatters into zeros, along rows. One program takes `rows` of them, and reads `columns` entries ahead."""
    tl.static_assert(CONFIG.block_lines == 32 * CONFIG.num_warps, "each row needs one thread, and each thread one row")
    STRIPS: tl.constexpr = (X.rows + CONFIG.block_lines - 1) // CONFIG.block_lines
    PER_BLOCK: tl.constexpr = X.block_columns // CONFIG.unroll
    AHEAD: tl.constexpr = CONFIG.unroll
    rows = tl.program_id(0) % STRIPS * CONFIG.block_lines + tl.arange(0, CONFIG.block_lines)
    down = rows % X.block_rows
    for term in range(TERMS):
        batch = tl.program_id(0) // STRIPS * TERMS + term
        begin, end = csr_row_range(csr, X, batch, tl.minimum(rows, X.rows - 1) // X.block_rows)
        end = tl.where(rows < X.rows, tl.minimum(end, begin + X.grid_columns), begin)
        for step in range(tl.max(end - begin) * PER_BLOCK):
            place = begin + step // PER_BLOCK
            known = tl.minimum(place, X.capacity - 1)
            slot = csr_slot(csr, X, batch, known)
            left = step % PER_BLOCK * CONFIG.unroll
            column = csr_column(csr, X, batch, known) * X.block_columns + left
            parcels: tl.tuple = ()
            for ahead in tl.static_range(AHEAD):
                index = tl.load(index_ptr + offsets(INDEX, panel_index(INDEX, batch, slot), down, left + ahead))
                value = tl.load(x_ptr + offsets(X, panel_index(X, batch, slot), down, left + ahead))
                offset, _, is_stored = aim(index, slot_map, batch, rows, column, FAR, AIM)
                parcels = parcels + ((offset, value, is_stored & (place < end) & (column + ahead < X.columns)),)
            for ahead in tl.static_range(AHEAD):
                _send(out_ptr, parcels[ahead], ADDS)


@triton.jit
def scatter_batch_kernel(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    near_slot_map: tl.tuple,
    union_coordinates: tl.tuple,
    slot_map: tl.tuple,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    INDEX: tl.constexpr,
    UNION: tl.constexpr,
    FAR: tl.constexpr,
    AIM: tl.constexpr,
    TERMS: tl.constexpr,
    ADDS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Scatters into zeros, across a batch of `TERMS` matrices. `UNION` has the blocks that any of them stores.

    One program takes `columns` entries of one such block, and reads `depth` matrices ahead.
    """
    tl.static_assert(
        CONFIG.block_lines == 32 * CONFIG.num_warps, "each entry needs one thread, and each thread one entry"
    )
    PER_BLOCK: tl.constexpr = X.panel_size // CONFIG.block_lines
    AHEAD: tl.constexpr = CONFIG.unroll
    program = tl.program_id(0)
    first = program // (UNION.capacity * PER_BLOCK) * TERMS
    row, column, is_used = slot_corner(union_coordinates, UNION, first, program // PER_BLOCK % UNION.capacity)
    entries = program % PER_BLOCK * CONFIG.block_lines + tl.arange(0, CONFIG.block_lines)
    down = entries // X.block_columns
    across = entries % X.block_columns
    is_real = is_used & in_bounds(X, row + down, column + across)
    for term in range(0, TERMS, AHEAD):
        parcels: tl.tuple = ()
        for ahead in tl.static_range(AHEAD):
            batch = first + tl.minimum(term + ahead, TERMS - 1)
            slot = look_up_slot(near_slot_map, X, batch, row, column)
            is_sent = is_real & (slot >= 0) & (term + ahead < TERMS)
            index_at = index_ptr + offsets(INDEX, panel_index(INDEX, batch, slot), down, across)
            index = tl.load(index_at, mask=is_sent, other=0, eviction_policy="evict_first")
            value_at = x_ptr + offsets(X, panel_index(X, batch, slot), down, across)
            value = tl.load(value_at, mask=is_sent, other=0, eviction_policy="evict_first")
            offset, _, is_stored = aim(index, slot_map, batch, row + down, column + across, FAR, AIM)
            parcels = parcels + ((offset, value, is_sent & is_stored),)
        for ahead in tl.static_range(AHEAD):
            _send(out_ptr, parcels[ahead], ADDS)


@triton.jit
def _send(out_ptr: tl.tensor, parcel: tl.tuple, ADDS: tl.constexpr) -> None:
    offset, value, is_sent = parcel
    if ADDS:  # The atomic spares the wait for the old value. No other thread touches this address.
        tl.atomic_add(out_ptr + offset, value.to(out_ptr.dtype.element_ty), mask=is_sent, sem="relaxed")
    else:
        tl.store(out_ptr + offset, value, mask=is_sent)
