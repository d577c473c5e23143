"""The stored blocks of a product of dense matrices. `jbs_kernels.product` has the conventions."""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    csr_slot,
    in_bounds,
    indices_of,
    load_tile,
    nan_if_overflowed,
    offsets,
    panel_index,
    slot_corner,
)
from jbs_kernels.common.gemm import add_product, finished, new_accumulator


@triton.jit
def sddmm_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out_order: tl.tuple,
    groups: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    SUMMED: tl.constexpr,
    MATRICES: tl.constexpr,
    GROUPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program computes a `rows` x `columns` tile: part of a block, or a group of blocks in one row.

    A single small block would read too much from L2 for its arithmetic. The blocks of a group share
    their rows of A, and their rows of B are gathered side by side for one wide product. `out_order`
    lists the blocks row by row, as `(rows, columns[, slots])`, and `groups` holds the first and last
    place of each group in it. With `splits`, that many programs each sum a share of k into a result
    of their own, so that few blocks with a long k still fill the GPU. An empty place in a group costs
    as much as a block, so with `halves` a short group takes a tile of half the width.
    """
    DOWN: tl.constexpr = OUT.block_rows // CONFIG.block_m
    ACROSS: tl.constexpr = max(OUT.block_columns // CONFIG.block_n, 1)
    program = tl.program_id(0)
    top = program // ACROSS % DOWN * CONFIG.block_m
    left = program % ACROSS * CONFIG.block_n
    group = program // (DOWN * ACROSS) % GROUPS
    result = program // (DOWN * ACROSS * GROUPS)  # the split, then the matrix
    origin = result % MATRICES * SUMMED
    first = group
    last = group
    if groups is not None:
        first = tl.load(indices_of(groups[0], OUT, origin, GROUPS) + group)
        last = tl.load(indices_of(groups[1], OUT, origin, GROUPS) + group)
    if (first < 0) | (first >= OUT.capacity):
        return

    pointers = (a, b, out_order, overflow_ptr, out_ptr)
    work = (result, first, last, top, left)
    HALF: tl.constexpr = CONFIG.block_n // 2
    if CONFIG.half_width:
        if (last - first) * OUT.block_columns < HALF:
            _sddmm_tile(pointers, work, A, B, OUT, CONFIG, HALF, SUMMED, MATRICES, PRECISION)
        else:
            _sddmm_tile(pointers, work, A, B, OUT, CONFIG, CONFIG.block_n, SUMMED, MATRICES, PRECISION)
    else:
        _sddmm_tile(pointers, work, A, B, OUT, CONFIG, CONFIG.block_n, SUMMED, MATRICES, PRECISION)


@triton.jit
def _sddmm_tile(
    pointers: tl.tuple,
    work: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUMMED: tl.constexpr,
    MATRICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    a, b, out_order, overflow_ptr, out_ptr = pointers
    result, first, last, top, left = work
    origin = result % MATRICES * SUMMED
    lanes = tl.arange(0, COLUMNS)
    places = first + lanes // OUT.block_columns
    is_member = places <= tl.minimum(last, OUT.capacity - 1)
    places = tl.minimum(places, OUT.capacity - 1)
    across = left + lanes % OUT.block_columns
    row, column, is_used = slot_corner(out_order, OUT, origin, first)
    row += top
    columns = slot_corner(out_order, OUT, origin, places)[1] + across

    STEPS: tl.constexpr = (A.columns + CONFIG.block_k - 1) // CONFIG.block_k
    SHARE: tl.constexpr = (SUMMED * STEPS + CONFIG.num_splits - 1) // CONFIG.num_splits
    begin = result // MATRICES * SHARE
    total = new_accumulator(CONFIG, COLUMNS)
    for step in range(begin, tl.where(is_used, tl.minimum(begin + SHARE, SUMMED * STEPS), begin)):
        batch = origin
        k = step * CONFIG.block_k
        if SUMMED > 1:
            batch += step // STEPS
            k = step % STEPS * CONFIG.block_k
        x = load_tile(a, A, panel_index(A, batch, 0), row, k, CONFIG.block_m, CONFIG.block_k)
        if B.tma:
            y = load_tile(b, B, panel_index(B, batch, 0), column + left, k, COLUMNS, CONFIG.block_k)
        else:
            ks = k + tl.arange(0, CONFIG.block_k)[None, :]
            tile_ptr = b + offsets(B, panel_index(B, batch, 0), columns[:, None], ks)
            y = tl.load(tile_ptr, mask=is_member[:, None] & in_bounds(B, columns[:, None], ks), other=0.0)
        total = add_product(total, x, y, A, B, CONFIG, PRECISION)

    slots = csr_slot(out_order, OUT, origin, places)
    down = tl.arange(0, CONFIG.block_m)[:, None]
    tile = tl.where(in_bounds(OUT, row + down, columns[None, :]), finished(total, CONFIG), 0.0)
    out_tile_ptr = out_ptr + offsets(OUT, (result * OUT.capacity + slots)[None, :], top + down, across[None, :])
    tl.store(out_tile_ptr, nan_if_overflowed(tile, overflow_ptr, result % MATRICES), mask=is_member[None, :])
