"""SDDMM: computes only the stored blocks of a product of dense matrices, with optional split-K.

`jbs_kernels.common.gemm` states the conventions of all GEMM kernels.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    block_origin,
    csr_slot,
    in_bounds,
    indices_of,
    load_tile,
    nan_if_overflowed,
    offsets,
    panel_index,
)
from jbs_kernels.common.gemm import mma, new_accumulator, undo_swap_ab


@triton.jit
def sddmm_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out_indices: tl.tuple,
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
    """Each program computes one `[block_m, block_n]` tile: part of a block, or a group of blocks in one block row.

    A single small block would read too much from L2 for the arithmetic that it does. The blocks of a group share their
    rows of A, and their rows of B are gathered into one wide tile. `out_indices` lists the blocks in block CSR order,
    as `(rows, columns[, slots])`. `groups` holds each group's first and last position in that list, or is None if each
    group is a single block.

    With split-K, `num_splits` programs each reduce a part of K into a partial result of their own, so that a few blocks
    with a long K still fill the GPU. An empty position in a group costs as much as a block, so with `half_width` a
    group that is at most half full uses a tile of half the width.
    """
    TILES_M: tl.constexpr = OUT.block_rows // CONFIG.block_m
    TILES_N: tl.constexpr = max(OUT.block_columns // CONFIG.block_n, 1)
    program = tl.program_id(0)
    row_in_block = program // TILES_N % TILES_M * CONFIG.block_m
    column_in_block = program % TILES_N * CONFIG.block_n
    group = program // (TILES_M * TILES_N) % GROUPS
    split_matrix = program // (TILES_M * TILES_N * GROUPS)  # split * MATRICES + matrix
    first_batch = split_matrix % MATRICES * SUMMED
    first = group
    last = group
    if groups is not None:
        first = tl.load(indices_of(groups[0], OUT, first_batch, GROUPS) + group)
        last = tl.load(indices_of(groups[1], OUT, first_batch, GROUPS) + group)
    if (first < 0) | (first >= OUT.capacity):
        return

    pointers = (a, b, out_indices, overflow_ptr, out_ptr)
    work = (split_matrix, first, last, row_in_block, column_in_block)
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
    """The main loop and the epilogue for a `[block_m, COLUMNS]` tile."""
    a, b, out_indices, overflow_ptr, out_ptr = pointers
    split_matrix, first, last, row_in_block, column_in_block = work
    first_batch = split_matrix % MATRICES * SUMMED
    lanes = tl.arange(0, COLUMNS)
    positions = first + lanes // OUT.block_columns
    in_group = positions <= tl.minimum(last, OUT.capacity - 1)
    positions = tl.minimum(positions, OUT.capacity - 1)
    columns_in_block = column_in_block + lanes % OUT.block_columns
    row, column, is_used = block_origin(out_indices, OUT, first_batch, first)
    row += row_in_block
    columns = block_origin(out_indices, OUT, first_batch, positions)[1] + columns_in_block

    STEPS: tl.constexpr = (A.columns + CONFIG.block_k - 1) // CONFIG.block_k
    STEPS_PER_SPLIT: tl.constexpr = (SUMMED * STEPS + CONFIG.num_splits - 1) // CONFIG.num_splits
    begin = split_matrix // MATRICES * STEPS_PER_SPLIT
    acc = new_accumulator(CONFIG, COLUMNS)
    for step in range(begin, tl.where(is_used, tl.minimum(begin + STEPS_PER_SPLIT, SUMMED * STEPS), begin)):
        batch = first_batch
        k = step * CONFIG.block_k
        if SUMMED > 1:
            batch += step // STEPS
            k = step % STEPS * CONFIG.block_k
        a_tile = load_tile(a, A, panel_index(A, batch, 0), row, k, CONFIG.block_m, CONFIG.block_k)
        if B.tma:
            b_tile = load_tile(b, B, panel_index(B, batch, 0), column + column_in_block, k, COLUMNS, CONFIG.block_k)
        else:
            ks = k + tl.arange(0, CONFIG.block_k)[None, :]
            tile_ptr = b + offsets(B, panel_index(B, batch, 0), columns[:, None], ks)
            b_tile = tl.load(tile_ptr, mask=in_group[:, None] & in_bounds(B, columns[:, None], ks), other=0.0)
        acc = mma(acc, a_tile, b_tile, A, B, CONFIG, PRECISION)

    # Each column of the tile has its own slot, since a group's blocks lie side by side.
    slots = csr_slot(out_indices, OUT, first_batch, positions)
    tile_rows = tl.arange(0, CONFIG.block_m)[:, None]
    tile = tl.where(in_bounds(OUT, row + tile_rows, columns[None, :]), undo_swap_ab(acc, CONFIG), 0.0)
    out_tile_ptr = out_ptr + offsets(
        OUT, (split_matrix * OUT.capacity + slots)[None, :], row_in_block + tile_rows, columns_in_block[None, :]
    )
    tl.store(out_tile_ptr, nan_if_overflowed(tile, overflow_ptr, split_matrix % MATRICES), mask=in_group[None, :])
