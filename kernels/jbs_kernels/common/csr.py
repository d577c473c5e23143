"""Reduces the rows of a sparse matrix entry by entry: SpMM, SpMV, row sums and maxima, and softmax's denominator.

It serves the blocks and dtypes that the tensor cores do not take. Row `i` of the matrix is row `i % block_rows` of each
block in its block row, so with blocks of 1 this is a plain CSR kernel.

A tile has `CONFIG.lanes` consecutive lanes for each of `CONFIG.block_m` rows, and they take the row's entries in turn.
Long rows are cut into pieces, as `pieces.py` describes. The pieces of a very long row are again cut into pieces, and so
on. Each level of that tree is a launch of the same kernel, and the last launch, `LEVEL == 0`, computes the rows.

An entry's term is the product of its `values`, which may be none. With shifts, that product `x` becomes
`exp(x - shift)`. With a dense matrix, it is then multiplied by the dense row that the entry's column names.

Given a `partner` with a dense row for each row, the kernel also stores the dot product of the two dense rows at each
entry. That is an SDDMM for which nothing more is gathered, so one pass gives both of SpMM's gradients. The dot products
are `[matrices, slices of columns, *blocks]`, with the blocks in the order of the rows.
"""

import triton
import triton.language as tl

from jbs_kernels.common import access
from jbs_kernels.common.access import (
    clamp,
    csr_row_range,
    csr_slot,
    indices_of,
    matrix_start,
    nan_if_overflowed,
    offsets,
    panel_index,
    to_accumulator,
    widen,
)
from jbs_kernels.common.pieces import add_partials, combine, cut, piece_range


@triton.jit
def csr_reduce_kernel(
    values: tl.tuple,
    dense_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    partner_ptr: tl.tensor,
    csr: tl.tuple,
    rows_ptr: tl.tensor,
    partials: tl.tuple,
    overflow_ptr: tl.tensor,
    dots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    LEVEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes `block_n` columns for `block_m` rows or, above level 0, for as many rows of pieces.

    Programs that run together share their columns, so that this slice of the dense matrix stays in the L2 cache.
    """
    A: tl.constexpr = SPEC.matrix
    HEIGHT: tl.constexpr = SPEC.heights[LEVEL]
    TILES_M: tl.constexpr = (HEIGHT + CONFIG.block_m - 1) // CONFIG.block_m
    TILES_N: tl.constexpr = (SPEC.width + CONFIG.block_n - 1) // CONFIG.block_n
    batch = tl.program_id(0) // (TILES_M * TILES_N)
    first_item = tl.program_id(0) % TILES_M * CONFIG.block_m
    columns = tl.program_id(0) // TILES_M % TILES_N * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, :]
    lanes = tl.arange(0, CONFIG.block_m * CONFIG.lanes)[:, None]
    item, lane = first_item + lanes // CONFIG.lanes, lanes % CONFIG.lanes
    block_row, row_in_block = item // A.block_rows, item % A.block_rows
    if LEVEL > 0:
        block_row = _owner(csr, rows_ptr, batch, item // A.block_rows, A, SPEC.spans[LEVEL])
    start, end = csr_row_range(csr, A, batch, clamp(block_row, A.grid_rows - 1))
    end = tl.where(item < HEIGHT, end, start)

    acc = tl.zeros((CONFIG.block_m * CONFIG.lanes, CONFIG.block_n), out_ptr.dtype.element_ty)
    acc = to_accumulator(acc)
    if SPEC.maximum:
        acc -= float("inf")
    # `start` and `end` count positions at first, and then the pieces of each level in turn.
    for below in tl.static_range(len(SPEC.heights) if LEVEL == 0 else LEVEL):
        first, last = start, end
        if below + 1 == LEVEL:
            first, last = piece_range(item // A.block_rows, start, end, SPEC.sizes[below])
        elif below + 1 < len(SPEC.heights):
            last, start, end = cut(start, end, SPEC.sizes[below])
        if (LEVEL == 0 or below + 1 == LEVEL) and below == 0:
            row = clamp(block_row * A.block_rows + row_in_block, A.rows - 1)
            sddmm: tl.tuple = ()
            if dots_ptr is not None:
                own_ptr = matrix_start(partner_ptr, SPEC.partner, batch) + widen(row, SPEC.partner) * SPEC.partner.pitch
                partner = tl.load(own_ptr + columns, mask=(first < last) & (columns < SPEC.width), other=0)
                sddmm = partner.to(acc.dtype), dots_ptr + (tl.program_id(0) // TILES_M).to(tl.int64) * A.entries
            acc = _add_entries(
                acc, values, dense_ptr, shifts_ptr, sddmm, csr, batch, row, (first, last), lane, columns, SPEC, CONFIG
            )
        elif LEVEL == 0 or below + 1 == LEVEL:
            partial_ptr = partials[below - 1] + (batch.to(tl.int64) * SPEC.heights[below] + row_in_block) * SPEC.width
            acc = add_partials(
                acc,
                partial_ptr + columns,
                columns < SPEC.width,
                (first, last),
                lane,
                A.block_rows * SPEC.width,
                CONFIG.lanes,
                CONFIG.unroll,
                SPEC.maximum,
            )

    items = first_item + tl.arange(0, CONFIG.block_m)[:, None]
    is_written = items < HEIGHT
    if LEVEL > 0:  # Most pieces of most matrices are empty, and nothing reads those.
        is_written = tl.max((last - first).reshape(CONFIG.block_m, CONFIG.lanes), 1, keep_dims=True) > 0
    result = nan_if_overflowed(_across_lanes(acc, SPEC.maximum, CONFIG), overflow_ptr, batch)
    if LEVEL > 0:
        out_ptr += (batch.to(tl.int64) * HEIGHT + items) * SPEC.width
    else:
        out_ptr = matrix_start(out_ptr, SPEC.out, batch) + widen(items, SPEC.out) * SPEC.out.pitch
    tl.store(out_ptr + columns, result, mask=is_written & (columns < SPEC.width))


@triton.jit
def _owner(
    csr: tl.tuple, rows_ptr: tl.tensor, batch: tl.tensor, piece: tl.tensor, A: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """The block row in which a piece of `SPAN` positions begins."""
    position = tl.minimum(piece, (A.capacity - 1) // SPAN) * SPAN
    return tl.load(indices_of(rows_ptr, A, batch, A.capacity) + csr_slot(csr, A, batch, position))


@triton.jit
def _add_entries(
    acc: tl.tensor,
    values: tl.tuple,
    dense_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    sddmm: tl.tuple,
    csr: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    positions: tl.tuple,
    lane: tl.tensor,
    columns: tl.tensor,
    SPEC: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Combines `acc` with the terms of each lane's row in the blocks at a range of `positions`.

    `sddmm` is empty, or (0 the partner's rows, 1 where to store the dot products).
    """
    A: tl.constexpr = SPEC.matrix
    UNROLL: tl.constexpr = CONFIG.unroll
    count = (positions[1] - positions[0]) * A.block_columns
    if shifts_ptr is not None:
        shift = tl.load(shifts_ptr + batch.to(tl.int64) * A.rows + row)
    if dense_ptr is not None:
        dense_ptr = matrix_start(dense_ptr, SPEC.dense, batch)
    for step in range(0, tl.max(count), CONFIG.lanes * UNROLL):
        entries: tl.tuple = ()
        dots: tl.tuple = ()
        for turn in tl.static_range(UNROLL):
            entry = step + turn * CONFIG.lanes + lane
            entries = entries + (_load_entry(values, csr, batch, row, positions[0], entry, entry < count, acc, SPEC),)
        for turn in tl.static_range(UNROLL):
            column, term, is_valid = entries[turn]
            if shifts_ptr is not None:
                term = tl.where(is_valid, tl.exp(term - shift), 0)
            if dense_ptr is not None:
                row_ptr = dense_ptr + widen(column, SPEC.dense) * SPEC.dense.pitch
                gathered = tl.load(row_ptr + columns, mask=is_valid & (columns < SPEC.width), other=0).to(acc.dtype)
                term *= gathered
                if len(sddmm) > 0:
                    dots = dots + (tl.sum(gathered * sddmm[0], 1, keep_dims=True),)
            acc = combine(acc, term, is_valid, SPEC.maximum)
        for turn in tl.static_range(len(dots)):  # A store between the loads would keep them from overlapping.
            entry = step + turn * CONFIG.lanes + lane
            offset = offsets(A, positions[0] + (entry >> A.column_bits), row % A.block_rows, entry % A.block_columns)
            access.store_unconverted(sddmm[1] + offset, dots[turn], entries[turn][2])
    return acc


@triton.jit
def _load_entry(
    values: tl.tuple,
    csr: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    entry: tl.tensor,
    is_valid: tl.tensor,
    like: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The column and the value of an entry, counted along `row` from the block at `first`, and whether it exists."""
    A: tl.constexpr = SPEC.matrix
    slot = first + (entry >> A.column_bits)
    column_in_block = entry & (A.block_columns - 1)
    block_column = tl.load(indices_of(csr[1], A, batch, A.capacity) + slot, mask=is_valid, other=0)
    column = _at_most(block_column, A.grid_columns - 1) * A.block_columns + column_in_block
    if not SPEC.in_order:
        slot = _at_most(
            tl.load(indices_of(csr[2], A, batch, A.capacity) + slot, mask=is_valid, other=0), A.capacity - 1
        )
    if A.partial_columns:
        is_valid &= column < A.columns
    offset = offsets(A, panel_index(A, batch, slot), row % A.block_rows, column_in_block)
    value = tl.full(entry.shape, 1, like.dtype)
    for factor in tl.static_range(len(values)):
        value *= tl.load(values[factor] + offset, mask=is_valid, other=0).to(like.dtype)
    return column, value, is_valid


@triton.jit
def _at_most(index: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """Keeps an index in range with one instruction, since a negative one is large as an unsigned number."""
    return tl.minimum(index.to(tl.uint32), LAST).to(tl.int32)


@triton.jit
def _across_lanes(acc: tl.tensor, MAXIMUM: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Reduces the lanes of each row to a `[block_m, block_n]` tile."""
    if CONFIG.lanes > 1:
        acc = acc.reshape(CONFIG.block_m, CONFIG.lanes, CONFIG.block_n)
        if MAXIMUM:
            acc = tl.where(tl.max((acc != acc).to(tl.int32), 1) > 0, float("nan"), tl.max(acc, 1))
        else:
            acc = tl.sum(acc, 1)
    return acc
