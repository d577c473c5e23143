"""Addressing of a dense or block-sparse `Matrix`: batch indices, block CSR look-ups, offsets and tile loads.

A slot is a block's index in the array of stored blocks. A position is its index in the block CSR order, which differs
from its slot only in a transposed matrix. A panel is what lies contiguous in memory: one block of a sparse matrix, or a
whole dense matrix.

Indices that are read from memory are clamped before use, so that no value can lead outside a buffer.
"""

import triton
import triton.language as tl

_STORE_32, _STORE_64 = (
    tl.constexpr(f"{{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.f{bits} [$1], $2; mov.b32 $0, 0; }}")
    for bits in (32, 64)
)


@triton.jit
def batch_index(batch: tl.tensor, MAP: tl.constexpr) -> tl.tensor:
    """The index of the matrix that the `BatchMap` assigns to a kernel's batch index."""
    index = batch * 0
    for axis in tl.static_range(len(MAP)):  # Each entry is (divisor, size, stride).
        index += batch // MAP[axis][0] % MAP[axis][1] * MAP[axis][2]
    return index


@triton.jit
def matrix_start(ptr: tl.tensor, ROWS: tl.constexpr, batch: tl.tensor) -> tl.tensor:
    """Points to one matrix of a batch that `Rows` describes."""
    STARTS: tl.constexpr = ROWS.starts
    for axis in tl.static_range(len(STARTS)):
        ptr += (batch // STARTS[axis][0] % STARTS[axis][1]).to(tl.int64) * STARTS[axis][2]
    return ptr


@triton.jit
def widen(index: tl.tensor, X: tl.constexpr) -> tl.tensor:
    """`index` as int64 if offsets into `X` need 64 bits."""
    if X.wide:
        index = index.to(tl.int64)
    return index


@triton.jit
def clamp(value: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), LAST)


@triton.jit
def indices_of(table_ptr: tl.tensor, X: tl.constexpr, batch: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """Points to one matrix's part of an index array that has `LENGTH` entries for each layout in the batch."""
    return table_ptr + batch_index(batch, X.table_map).to(tl.int64) * LENGTH


@triton.jit
def csr_row_range(csr: tl.tuple, X: tl.constexpr, batch: tl.tensor, block_row: tl.tensor) -> tl.tuple:
    """The positions at which a block row begins and ends in `csr`, which is `(starts, columns[, slots])`."""
    starts_ptr = indices_of(csr[0], X, batch, X.grid_rows + 1) + block_row
    return clamp(tl.load(starts_ptr), X.capacity), clamp(tl.load(starts_ptr + 1), X.capacity)


@triton.jit
def csr_column(csr: tl.tuple, X: tl.constexpr, batch: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The block column of the block at a position in `csr`."""
    return clamp(tl.load(indices_of(csr[1], X, batch, X.capacity) + position), X.grid_columns - 1)


@triton.jit
def csr_slot(csr: tl.tuple, X: tl.constexpr, batch: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The slot of the block at a position in `csr`."""
    if X.transposed:
        position = clamp(tl.load(indices_of(csr[2], X, batch, X.capacity) + position), X.capacity - 1)
    return position


@triton.jit
def find_slot(csr: tl.tuple, X: tl.constexpr, batch: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Binary-searches a block row for the block that holds an entry, and returns its position in `csr`, or -1.

    The position is also the slot, unless `X` is transposed.
    """
    STEPS: tl.constexpr = X.search_steps
    position, end = csr_row_range(csr, X, batch, row // X.block_rows)
    block_column = column // X.block_columns
    for step in tl.static_range(STEPS):
        last = position + (1 << (STEPS - 1 - step)) - 1
        is_before = (last < end) & (csr_column(csr, X, batch, tl.minimum(last, X.capacity - 1)) < block_column)
        position = tl.where(is_before, last + 1, position)
    is_stored = (position < end) & (csr_column(csr, X, batch, tl.minimum(position, X.capacity - 1)) == block_column)
    return tl.where(is_stored, position, -1)


@triton.jit
def look_up_slot(slot_map: tl.tuple, X: tl.constexpr, batch: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The slot of the block that holds an entry, or -1. The row and column are first clamped to the matrix.

    `slot_map` is either `csr`, or a tuple of one array over the block grid that holds each block's slot or -1.
    """
    row = clamp(row, X.rows - 1)
    column = clamp(column, X.columns - 1)
    if len(slot_map) == 1:
        grid_ptr = indices_of(slot_map[0], X, batch, X.grid_rows * X.grid_columns)
        if X.transposed:
            slot = tl.load(grid_ptr + (column // X.block_columns * X.grid_rows + row // X.block_rows))
        else:
            slot = tl.load(grid_ptr + (row // X.block_rows * X.grid_columns + column // X.block_columns))
    else:
        slot = find_slot(slot_map, X, batch, row, column)
        if X.transposed:
            slot = tl.where(slot < 0, -1, csr_slot(slot_map, X, batch, tl.maximum(slot, 0)))
    return slot


@triton.jit
def scheduled_work(program: tl.tensor, SCHEDULE: tl.constexpr, WORK_ITEMS: tl.constexpr) -> tl.tuple:
    """Maps a program to a matrix of the result and to one of its work items, in the order of a `BatchSchedule`."""
    position = program // (WORK_ITEMS * SCHEDULE.group_size) * SCHEDULE.group_size + program % SCHEDULE.group_size
    return batch_index(position, SCHEDULE.order), program // SCHEDULE.group_size % WORK_ITEMS


@triton.jit
def to_accumulator(values: tl.tensor) -> tl.tensor:
    """Converts `values` to float32 if their dtype has fewer than 32 bits."""
    if values.dtype.primitive_bitwidth < 32:
        values = values.to(tl.float32)
    return values


@triton.jit
def block_origin(coordinates: tl.tuple, X: tl.constexpr, batch: tl.tensor, slot: tl.tensor) -> tl.tuple:
    """The first row and column of the block in a slot, and whether the slot is in use.

    `coordinates` holds the block row and the block column of each slot.
    """
    row = tl.load(indices_of(coordinates[0], X, batch, X.capacity) + slot)
    column = tl.load(indices_of(coordinates[1], X, batch, X.capacity) + slot)
    first_row = clamp(row, X.grid_rows - 1) * X.block_rows
    return first_row, clamp(column, X.grid_columns - 1) * X.block_columns, row >= 0


@triton.jit
def panel_index(X: tl.constexpr, batch: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The index of a dense matrix, or of a sparse matrix's block, among all the panels of the array."""
    index = batch_index(batch, X.data_map)
    if X.sparse:
        index = index * X.capacity + slot
    return index


@triton.jit
def offsets(X: tl.constexpr, panel: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The element offsets of entries in the array, given their rows and columns within a panel."""
    within = widen(rows, X) * X.row_stride + widen(columns, X) * X.column_stride
    return widen(panel, X) * X.panel_size + within


@triton.jit
def all_true(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile of True. Gluon kernels share this code, and there `tl.full` would need a layout."""
    return (rows == rows) & (columns == columns)


@triton.jit
def in_bounds(X: tl.constexpr, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Masks the entries that lie inside the matrix. It compiles to nothing unless there are partial tiles."""
    mask = all_true(rows, columns)
    if X.partial_rows:
        mask &= rows < X.rows
    if X.partial_columns:
        mask &= columns < X.columns
    return mask


@triton.jit
def load_tile(
    source: tl.tensor,
    X: tl.constexpr,
    panel: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Loads the `[ROWS, COLUMNS]` tile that starts at `(row, column)` of the matrix, with zeros beyond its edges.

    `source` is a TMA descriptor if `X.tma`, and a pointer otherwise. TMA cannot see an edge of the matrix that lies
    inside a block, so beyond such an edge it loads whatever the block's padding holds.
    """
    panel_row = row
    panel_column = column
    if X.sparse:
        panel_row = row % X.block_rows
        panel_column = column % X.block_columns
    if X.tma:
        if X.transposed:
            tile = source.load([panel, panel_column, panel_row]).reshape(COLUMNS, ROWS).T
        else:
            tile = source.load([panel, panel_row, panel_column]).reshape(ROWS, COLUMNS)
    else:
        tile_rows = tl.arange(0, ROWS)[:, None]
        tile_columns = tl.arange(0, COLUMNS)[None, :]
        base_ptr = source + offsets(X, panel, tl.multiple_of(panel_row, ROWS), tl.multiple_of(panel_column, COLUMNS))
        tile_ptr = base_ptr + offsets(X, panel * 0, tile_rows, tile_columns)
        tile = tl.load(tile_ptr, mask=in_bounds(X, row + tile_rows, column + tile_columns), other=0.0)
    return tile


@triton.jit
def nan_if_overflowed(values: tl.tensor, overflow_ptr: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """Replaces `values` with NaN if a layout that this matrix of the result depends on has overflowed its capacity.

    Integers have no NaN, so a signed dtype gets its minimum and an unsigned one its maximum.
    """
    if overflow_ptr is not None:
        if values.dtype.is_floating():
            sentinel = tl.cast(float("nan"), tl.float32).to(values.dtype)
        elif values.dtype.is_int_signed():
            sentinel = tl.full((), values.dtype.get_int_min_value(), values.dtype)
        else:
            sentinel = tl.full((), values.dtype.get_int_max_value(), values.dtype)
        values = tl.where(tl.load(overflow_ptr + matrix) != 0, sentinel, values)
    return values


@triton.jit
def store_unconverted(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores float32 or float64 from the threads that hold it. `tl.store` would first move it through shared memory."""
    if values.dtype == tl.float64:
        tl.inline_asm_elementwise(_STORE_64, "=r,l,d,r", [pointers, values, mask.to(tl.int32)], tl.int32, False, 1)
    else:
        tl.inline_asm_elementwise(_STORE_32, "=r,l,f,r", [pointers, values, mask.to(tl.int32)], tl.int32, False, 1)
