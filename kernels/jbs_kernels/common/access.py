"""How kernels find their way around a `Matrix`: its batch, its tables and its tiles.

Whatever is read from a table is clamped before use, so that no value leads outside a buffer.
"""

import triton
import triton.language as tl


@triton.jit
def batch_index(batch: tl.tensor, MAP: tl.constexpr) -> tl.tensor:
    """The matrix that a `BatchMap` gives for a batch number."""
    index = batch * 0
    for term in tl.static_range(len(MAP)):
        index += batch // MAP[term][0] % MAP[term][1] * MAP[term][2]
    return index


@triton.jit
def widen(index: tl.tensor, X: tl.constexpr) -> tl.tensor:
    if X.wide:
        index = index.to(tl.int64)
    return index


@triton.jit
def clamp(value: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), LAST)


@triton.jit
def indices_of(table_ptr: tl.tensor, X: tl.constexpr, batch: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """The start of one matrix's table, where each has `LENGTH` entries."""
    return table_ptr + batch_index(batch, X.table_map).to(tl.int64) * LENGTH


@triton.jit
def csr_row_range(csr: tl.tuple, X: tl.constexpr, batch: tl.tensor, line: tl.tensor) -> tl.tuple:
    """Where block row `line` begins and ends in `csr`, which is `(starts, columns[, slots])`."""
    starts_ptr = indices_of(csr[0], X, batch, X.grid_rows + 1) + line
    return clamp(tl.load(starts_ptr), X.capacity), clamp(tl.load(starts_ptr + 1), X.capacity)


@triton.jit
def csr_column(csr: tl.tuple, X: tl.constexpr, batch: tl.tensor, place: tl.tensor) -> tl.tensor:
    """The block column at a place in `csr`."""
    return clamp(tl.load(indices_of(csr[1], X, batch, X.capacity) + place), X.grid_columns - 1)


@triton.jit
def csr_slot(csr: tl.tuple, X: tl.constexpr, batch: tl.tensor, place: tl.tensor) -> tl.tensor:
    """The slot of the block at a place in `csr`."""
    if X.transposed:
        place = clamp(tl.load(indices_of(csr[2], X, batch, X.capacity) + place), X.capacity - 1)
    return place


@triton.jit
def find_slot(csr: tl.tuple, X: tl.constexpr, batch: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The slot of the block that holds an entry, or -1. A binary search of its block row."""
    STEPS: tl.constexpr = X.search_steps
    place, end = csr_row_range(csr, X, batch, row // X.block_rows)
    wanted = column // X.block_columns
    for step in tl.static_range(STEPS):
        last = place + (1 << (STEPS - 1 - step)) - 1
        is_before = (last < end) & (csr_column(csr, X, batch, tl.minimum(last, X.capacity - 1)) < wanted)
        place = tl.where(is_before, last + 1, place)
    is_stored = (place < end) & (csr_column(csr, X, batch, tl.minimum(place, X.capacity - 1)) == wanted)
    return tl.where(is_stored, place, -1)


@triton.jit
def look_up_slot(slot_map: tl.tuple, X: tl.constexpr, batch: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`find_slot` for any row and column. A slot_map is `csr`, or one table with each block's slot or -1."""
    row = clamp(row, X.rows - 1)
    column = clamp(column, X.columns - 1)
    if len(slot_map) == 1:
        cells_ptr = indices_of(slot_map[0], X, batch, X.grid_rows * X.grid_columns)
        if X.transposed:
            slot = tl.load(cells_ptr + (column // X.block_columns * X.grid_rows + row // X.block_rows))
        else:
            slot = tl.load(cells_ptr + (row // X.block_rows * X.grid_columns + column // X.block_columns))
    else:
        slot = find_slot(slot_map, X, batch, row, column)
        if X.transposed:
            slot = tl.where(slot < 0, -1, csr_slot(slot_map, X, batch, tl.maximum(slot, 0)))
    return slot


@triton.jit
def scheduled_work(program: tl.tensor, SCHEDULE: tl.constexpr, JOBS: tl.constexpr) -> tl.tuple:
    """A program's matrix of the result, and which of that matrix's `JOBS` it has."""
    place = program // (JOBS * SCHEDULE.together) * SCHEDULE.together + program % SCHEDULE.together
    return batch_index(place, SCHEDULE.order), program // SCHEDULE.together % JOBS


@triton.jit
def to_accumulator(values: tl.tensor) -> tl.tensor:
    """`values` in the dtype that sums are made in."""
    if values.dtype.primitive_bitwidth < 32:
        values = values.to(tl.float32)
    return values


@triton.jit
def slot_corner(coordinates: tl.tuple, X: tl.constexpr, batch: tl.tensor, slot: tl.tensor) -> tl.tuple:
    """The first row and column of the block in a slot, and whether the slot is in use."""
    row = tl.load(indices_of(coordinates[0], X, batch, X.capacity) + slot)
    column = tl.load(indices_of(coordinates[1], X, batch, X.capacity) + slot)
    first_row = clamp(row, X.grid_rows - 1) * X.block_rows
    return first_row, clamp(column, X.grid_columns - 1) * X.block_columns, row >= 0


@triton.jit
def panel_index(X: tl.constexpr, batch: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The number of a dense matrix, or of a sparse matrix's block, in the whole array."""
    index = batch_index(batch, X.data_map)
    if X.sparse:
        index = index * X.capacity + slot
    return index


@triton.jit
def offsets(X: tl.constexpr, panel: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Where entries lie, given their rows and columns within a panel."""
    within = widen(rows, X) * X.row_stride + widen(columns, X) * X.column_stride
    return widen(panel, X) * X.panel_size + within


@triton.jit
def all_true(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile of True. Gluon kernels share this code, and there `tl.full` would need a layout."""
    return (rows == rows) & (columns == columns)


@triton.jit
def in_bounds(X: tl.constexpr, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Which entries lie inside the matrix. Compiles to nothing unless the matrix is ragged."""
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
    """The tile whose first entry is at `(row, column)` of the matrix, with zeros beyond its edges.

    TMA cannot see the edges inside a block, so there it leaves whatever the padding holds.
    """
    top = row
    left = column
    if X.sparse:
        top = row % X.block_rows
        left = column % X.block_columns
    if X.tma:
        if X.transposed:
            tile = source.load([panel, left, top]).reshape(COLUMNS, ROWS).T
        else:
            tile = source.load([panel, top, left]).reshape(ROWS, COLUMNS)
    else:
        down = tl.arange(0, ROWS)[:, None]
        across = tl.arange(0, COLUMNS)[None, :]
        corner_ptr = source + offsets(X, panel, tl.multiple_of(top, ROWS), tl.multiple_of(left, COLUMNS))
        tile_ptr = corner_ptr + offsets(X, panel * 0, down, across)
        tile = tl.load(tile_ptr, mask=in_bounds(X, row + down, column + across), other=0.0)
    return tile


@triton.jit
def nan_if_overflowed(values: tl.tensor, overflow_ptr: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """NaN in place of `values` if a layout behind this matrix of the result has overflowed.

    For integers it is the least signed one, or the greatest unsigned one.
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
