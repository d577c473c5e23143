"""Assigns the rows of a sparse matrix to the rows of a tile, for the kernels that go entry by entry.

Row `i` of the matrix is row `i % block_rows` of each block in its block row, so with blocks of 1 this is plain CSR.

A tile has `CONFIG.lanes` lanes for each of `CONFIG.block_m` rows, and they take the row's entries in turn. It may hold
those for `CONFIG.packed` consecutive matrices, such as heads, whose gathers then fall in the same cache lines.

Long rows are cut into pieces, as `pieces.py` describes. The pieces of a very long row are again cut into pieces, and so
on. Each level of that tree is a launch of the same kernel, and the last launch, `LEVEL == 0`, computes the rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.common.access import batch_index, clamp, csr_row_range, csr_slot, indices_of, offsets, widen
from jbs_kernels.common.pieces import cut, piece_range


class Lanes(NamedTuple):
    """The work of each row of a tile. Each tensor is a column of the tile, or a scalar."""

    batch: tl.tensor
    row: tl.tensor  # of the matrix
    item: tl.tensor  # the row of this launch's result
    lane: tl.tensor
    ranges: tl.tuple  # the (first, last) positions to read, and then the same for the pieces of each level
    writes: tl.tensor  # whether this lane stores the item's result


class Entry(NamedTuple):
    """One entry for each lane."""

    position: tl.tensor  # of its block
    column: tl.tensor
    is_valid: tl.tensor


@triton.jit
def outer_index(TREE: tl.constexpr, LEVEL: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """How many times the programs before this one have covered all the items."""
    return tl.program_id(0) // ((TREE.heights[LEVEL] + CONFIG.block_m - 1) // CONFIG.block_m)


@triton.jit
def assign_lanes(
    csr: tl.tuple, rows_ptr: tl.tensor, pack: tl.tensor, TREE: tl.constexpr, LEVEL: tl.constexpr, CONFIG: tl.constexpr
) -> Lanes:
    """This program's lanes in one pack of matrices. `rows_ptr` has the block row of each slot."""
    A: tl.constexpr = TREE.matrix
    HEIGHT: tl.constexpr = TREE.heights[LEVEL]
    index = tl.arange(0, CONFIG.block_m * CONFIG.lanes * CONFIG.packed)[:, None]
    first_item = tl.program_id(0) % ((HEIGHT + CONFIG.block_m - 1) // CONFIG.block_m) * CONFIG.block_m
    item, lane = first_item + index // (CONFIG.lanes * CONFIG.packed), index // CONFIG.packed % CONFIG.lanes
    batch, exists = pack, item < HEIGHT
    if CONFIG.packed > 1:
        batch = pack * CONFIG.packed + index % CONFIG.packed
        batch, exists = tl.minimum(batch, TREE.matrices - 1), exists & (batch < TREE.matrices)
    block_row = item // A.block_rows
    if LEVEL > 0:  # A piece belongs to the row in which it begins.
        position = tl.minimum(block_row, (A.capacity - 1) // TREE.spans[LEVEL]) * TREE.spans[LEVEL]
        block_row = tl.load(indices_of(rows_ptr, A, batch, A.capacity) + csr_slot(csr, A, batch, position))
    block_row = clamp(block_row, A.grid_rows - 1)
    start, end = csr_row_range(csr, A, batch, block_row)
    end = tl.where(exists, end, start)

    # `start` and `end` count positions at first, and then the pieces of each level in turn.
    ranges: tl.tuple = ()
    for below in tl.static_range(len(TREE.heights) if LEVEL == 0 else LEVEL):
        first, last = start, end
        if below + 1 == LEVEL:
            first, last = piece_range(item // A.block_rows, start, end, TREE.sizes[below])
            exists = first < last  # Most pieces of most matrices are empty, and nothing reads those.
        elif below + 1 < len(TREE.heights):
            last, start, end = cut(start, end, TREE.sizes[below])
        ranges = ranges + ((first, last),)
    row = tl.minimum(block_row * A.block_rows + item % A.block_rows, A.rows - 1)
    return Lanes(batch, row, item, lane, ranges, exists & (lane == 0))


@triton.jit
def count_entries(lanes: Lanes, A: tl.constexpr) -> tl.tensor:
    return (lanes.ranges[0][1] - lanes.ranges[0][0]) * A.block_columns


@triton.jit
def load_entries(csr: tl.tuple, lanes: Lanes, step: tl.tensor, A: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Each lane's next `CONFIG.unroll` entries, after the first `step` of its row's."""
    UNROLL: tl.constexpr = CONFIG.unroll
    entries: tl.tuple = ()
    for turn in tl.static_range(UNROLL):
        entry = step + turn * CONFIG.lanes + lanes.lane
        position, is_valid = lanes.ranges[0][0] + (entry >> A.column_bits), entry < count_entries(lanes, A)
        block_column = tl.load(indices_of(csr[1], A, lanes.batch, A.capacity) + position, mask=is_valid, other=0)
        column = at_most(block_column, A.grid_columns - 1) * A.block_columns + (entry & (A.block_columns - 1))
        if A.partial_columns:
            column, is_valid = tl.minimum(column, A.columns - 1), is_valid & (column < A.columns)
        entries = entries + (Entry(position, column, is_valid),)
    return entries


@triton.jit
def at_most(index: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """Keeps an index in range with one instruction, since a negative one is large as an unsigned number."""
    return tl.minimum(index.to(tl.uint32), LAST).to(tl.int32)


@triton.jit
def row_pointer(
    ptr: tl.tensor, ROWS: tl.constexpr, batch: tl.tensor, row: tl.tensor, columns: tl.tensor = 0
) -> tl.tensor:
    """Points into a row of the dense matrices that `Rows` describes. One 32-bit offset takes the fewest registers."""
    return ptr + (batch_index(widen(batch, ROWS), ROWS.starts) + columns + widen(row, ROWS) * ROWS.pitch)


@triton.jit
def entry_pointer(
    ptr: tl.tensor,
    ROWS: tl.constexpr,
    batch: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    A: tl.constexpr,
) -> tl.tensor:
    """Points to an entry of blocks that `ROWS` describes as a matrix of one column."""
    within = offsets(A, widen(slot, ROWS), row & (A.block_rows - 1), column & (A.block_columns - 1))
    return row_pointer(ptr, ROWS, batch, within)


@triton.jit
def partial_pointer(
    ptr: tl.tensor, lanes: Lanes, item: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Points to a row of a level's partial results, which are `[matrices, HEIGHT, WIDTH]`."""
    return ptr + (lanes.batch.to(tl.int64) * HEIGHT + item) * WIDTH


@triton.jit
def across_lanes(x: tl.tensor, CONFIG: tl.constexpr, MAXIMUM: tl.constexpr = False) -> tl.tensor:
    """Gives each lane the sum over all the lanes of its row or, with NaN above all, their maximum."""
    if CONFIG.lanes > 1:
        split = x.reshape(CONFIG.block_m, CONFIG.lanes, CONFIG.packed, x.shape[1])
        if MAXIMUM:
            has_nan = tl.max((split != split).to(tl.int32), 1, keep_dims=True) > 0
            total = tl.where(has_nan, float("nan"), tl.max(split, 1, keep_dims=True))
        else:
            total = tl.sum(split, 1, keep_dims=True)
        x = tl.broadcast(total, split)[0].reshape(x.shape)
    return x
