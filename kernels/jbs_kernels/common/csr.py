"""Reduces the rows of a sparse matrix entry by entry: SpMM, SpMV, row sums and maxima, and softmax's denominator.

It serves the blocks and dtypes that the tensor cores do not take. `lanes.py` describes how it divides the rows.

An entry's term is the product of its `values`, which may be none. With shifts, that product `x` becomes
`exp(x - shift)`. With a dense matrix, it is then multiplied by the dense row that the entry's column names.

Given a `partner` with a dense row for each row, the kernel also stores the dot product of the two dense rows at each
entry. That is an SDDMM for which nothing more is gathered, so one pass gives both of SpMM's gradients. The dot products
are `[slices of columns, matrices, *blocks]`, with the blocks in the order of the rows.
"""

import triton
import triton.language as tl

from jbs_kernels.common import access
from jbs_kernels.common.access import indices_of, nan_if_overflowed, to_accumulator
from jbs_kernels.common.lanes import (
    Entry,
    Lanes,
    across_lanes,
    assign_lanes,
    at_most,
    count_entries,
    entry_pointer,
    load_entries,
    outer_index,
    partial_pointer,
    row_pointer,
)
from jbs_kernels.common.pieces import add_partials, combine


@triton.jit
def csr_reduce_kernel(
    values: tl.tuple,
    dense_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    partner_ptr: tl.tensor,
    overflow_ptr: tl.tensor,
    csr: tl.tuple,
    rows_ptr: tl.tensor,
    partials: tl.tuple,
    dots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    LEVEL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes `block_n` columns for `block_m` rows or, above level 0, for as many rows of pieces.

    Programs that run together share their columns, so that this slice of the dense matrix stays in the L2 cache.
    """
    TREE: tl.constexpr = SPEC.tree
    SLICES: tl.constexpr = (SPEC.width + CONFIG.block_n - 1) // CONFIG.block_n
    outer = outer_index(TREE, LEVEL, CONFIG)
    lanes = assign_lanes(csr, rows_ptr, outer // SLICES, TREE, LEVEL, CONFIG)
    columns = outer % SLICES * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, :]

    acc = to_accumulator(tl.zeros((lanes.row.shape[0], CONFIG.block_n), out_ptr.dtype.element_ty))
    if SPEC.maximum:
        acc -= float("inf")
    if LEVEL <= 1:
        sddmm: tl.tuple = ()
        if dots_ptr is not None:
            is_read = (count_entries(lanes, TREE.matrix) > 0) & (columns < SPEC.width)
            partner = tl.load(row_pointer(partner_ptr, SPEC.partner, lanes.batch, lanes.row, columns), is_read, 0)
            sddmm = partner.to(acc.dtype), dots_ptr, outer % SLICES * TREE.matrices + lanes.batch
        acc = _add_entries(acc, values, dense_ptr, shifts_ptr, sddmm, csr, lanes, columns, SPEC, CONFIG)
    for below in tl.static_range(1, len(lanes.ranges)):
        if LEVEL == 0 or below + 1 == LEVEL:
            acc = add_pieces(acc, partials[below - 1], lanes, columns, below, TREE, SPEC.width, CONFIG, SPEC.maximum)

    result = across_lanes(acc, CONFIG, SPEC.maximum)
    if LEVEL > 0:
        out_ptr = partial_pointer(out_ptr, lanes, lanes.item, TREE.heights[LEVEL], SPEC.width)
    else:
        result = nan_if_overflowed(result, overflow_ptr, lanes.batch)
        out_ptr = row_pointer(out_ptr, SPEC.out, lanes.batch, lanes.item)
    tl.store(out_ptr + columns, result, mask=lanes.writes & (columns < SPEC.width))


@triton.jit
def add_pieces(
    acc: tl.tensor,
    partials_ptr: tl.tensor,
    lanes: Lanes,
    columns: tl.tensor,
    BELOW: tl.constexpr,
    TREE: tl.constexpr,
    WIDTH: tl.constexpr,
    CONFIG: tl.constexpr,
    MAXIMUM: tl.constexpr = False,
) -> tl.tensor:
    """Combines `acc` with each lane's share of the partial results at level `BELOW`."""
    ROWS: tl.constexpr = TREE.matrix.block_rows
    UNROLL: tl.constexpr = 4 if CONFIG.unroll < 4 else CONFIG.unroll
    first_ptr = partial_pointer(partials_ptr, lanes, lanes.item % ROWS, TREE.heights[BELOW], WIDTH) + columns
    pieces = lanes.ranges[BELOW]
    return add_partials(
        acc, first_ptr, columns < WIDTH, pieces, lanes.lane, ROWS * WIDTH, CONFIG.lanes, UNROLL, MAXIMUM
    )


@triton.jit
def _add_entries(
    acc: tl.tensor,
    values: tl.tuple,
    dense_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    sddmm: tl.tuple,
    csr: tl.tuple,
    lanes: Lanes,
    columns: tl.tensor,
    SPEC: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Combines `acc` with the terms of each lane's entries.

    `sddmm` is empty, or (0 the partner's rows, 1 the array of dot products, 2 the matrix in that array).
    """
    A: tl.constexpr = SPEC.tree.matrix
    UNROLL: tl.constexpr = CONFIG.unroll
    if shifts_ptr is not None:
        shift = tl.load(shifts_ptr + lanes.batch.to(tl.int64) * A.rows + lanes.row)
    for step in range(0, tl.max(count_entries(lanes, A)), CONFIG.lanes * UNROLL):
        entries = load_entries(csr, lanes, step, A, CONFIG)
        terms: tl.tuple = ()
        dots: tl.tuple = ()
        for turn in tl.static_range(UNROLL):
            terms = terms + (_load_value(values, csr, lanes, entries[turn], acc, SPEC),)
        for turn in tl.static_range(UNROLL):
            term, is_valid = terms[turn], entries[turn].is_valid
            if shifts_ptr is not None:
                term = tl.where(is_valid, tl.exp(term - shift), 0)
            if dense_ptr is not None:
                row_ptr = row_pointer(dense_ptr, SPEC.dense, lanes.batch, entries[turn].column, columns)
                gathered = tl.load(row_ptr, mask=is_valid & (columns < SPEC.width), other=0).to(acc.dtype)
                term = tl.where(term == 0, 0, term * gathered) if SPEC.skips_zeros else term * gathered
                if len(sddmm) > 0:
                    dots = dots + (tl.sum(gathered * sddmm[0], 1, keep_dims=True),)
            acc = combine(acc, term, is_valid, SPEC.maximum)
        for turn in tl.static_range(len(dots)):  # A store between the loads would keep them from overlapping.
            entry = entries[turn]
            dot_ptr = entry_pointer(sddmm[1], SPEC.dots, sddmm[2], entry.position, lanes.row, entry.column, A)
            access.store_unconverted(dot_ptr, dots[turn], entry.is_valid)
    return acc


@triton.jit
def _load_value(
    values: tl.tuple, csr: tl.tuple, lanes: Lanes, entry: Entry, like: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    A: tl.constexpr = SPEC.tree.matrix
    slot = entry.position
    if not SPEC.in_order:
        slot = tl.load(indices_of(csr[2], A, lanes.batch, A.capacity) + slot, mask=entry.is_valid, other=0)
        slot = at_most(slot, A.capacity - 1)
    value = tl.full(slot.shape, 1, like.dtype)
    for factor in tl.static_range(len(values)):
        value_ptr = entry_pointer(values[factor], SPEC.values, lanes.batch, slot, lanes.row, entry.column, A)
        value *= tl.load(value_ptr, mask=entry.is_valid, other=0).to(like.dtype)
    return value
