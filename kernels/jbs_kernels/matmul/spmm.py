"""SpMM with a block CSR first operand, and the general SpGEMM, which shares its kernel.

`jbs_kernels.common.gemm` states the conventions of all GEMM kernels.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    block_origin,
    clamp,
    csr_column,
    csr_row_range,
    csr_slot,
    indices_of,
    load_tile,
    panel_index,
)
from jbs_kernels.common.gemm import mma, new_accumulator, store_tile, swizzled_tile
from jbs_kernels.matmul.bit_sets import WINDOW, lowest_bit


@triton.jit
def spmm_kernel(
    a: tl.tensor,
    a_csr: tl.tuple,
    b: tl.tensor,
    b_csr: tl.tuple,
    out_coordinates: tl.tuple,
    order_ptr: tl.tensor,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    SUMMED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each program computes one `[block_m, block_n]` tile of `A @ B.T`. A is sparse, and B and the result may be.

    The main loop runs over one block row of A, `block_k` columns at a time. L2 traffic limits the speed with small
    blocks, so for a dense B the tile is as wide as the registers allow. If `order_ptr` is given, it holds the order in
    which the programs take the slots of a sparse result.
    """
    program = tl.program_id(0)
    if OUT.sparse:
        TILES_M: tl.constexpr = OUT.block_rows // CONFIG.block_m
        TILES_N: tl.constexpr = OUT.block_columns // CONFIG.block_n
        slot = program // (TILES_M * TILES_N) % OUT.capacity
        matrix = program // (TILES_M * TILES_N * OUT.capacity)
        if order_ptr is not None:
            slot = clamp(tl.load(indices_of(order_ptr, OUT, matrix * SUMMED, OUT.capacity) + slot), OUT.capacity - 1)
        row, column, is_used = block_origin(out_coordinates, OUT, matrix * SUMMED, slot)
        row += program // TILES_N % TILES_M * CONFIG.block_m
        column += program % TILES_N * CONFIG.block_n
    else:
        matrix, row, column = swizzled_tile(program, OUT, CONFIG)
        row *= CONFIG.block_m
        slot = 0
        is_used = True

    acc = new_accumulator(CONFIG, CONFIG.block_n)
    for batch_offset in range(SUMMED):
        batch = matrix * SUMMED + batch_offset
        begin, end = csr_row_range(a_csr, A, batch, row // A.block_rows)
        end = tl.where(is_used, end, begin)
        if B.sparse:
            acc = _add_spgemm(acc, a, a_csr, b, b_csr, batch, row, column, begin, end, A, B, CONFIG, PRECISION)
        else:
            STEPS: tl.constexpr = A.block_columns // CONFIG.block_k
            k, a_slot = _locate_step(a_csr, A, batch, begin * STEPS, CONFIG)
            for step in range(begin * STEPS, end * STEPS):
                acc = _mma_step(acc, a, b, batch, a_slot, row, column, k, A, B, CONFIG, PRECISION)
                k, a_slot = _locate_step(a_csr, A, batch, step + 1, CONFIG)
    store_tile(acc, overflow_ptr, out_ptr, matrix, slot, row, column, OUT, CONFIG)


@triton.jit
def spmm_multi_tile_kernel(
    a: tl.tensor,
    a_csr: tl.tuple,
    b: tl.tensor,
    order_ptr: tl.tensor,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """SpMM with a dense B and result, where each program computes `tiles_per_program` adjacent tiles of a block row.

    A tile that fills an SM leaves no room for a second program that could hide its prologue. So one flattened loop runs
    through all the tiles, and the next tile's operands load during the previous tile's epilogue. The programs are then
    few and of uneven length, so `order_ptr` lists the block rows with the longest first.
    """
    STEPS: tl.constexpr = A.block_columns // CONFIG.block_k
    batch, tile_m, column = swizzled_tile(tl.program_id(0), OUT, CONFIG)
    block_row = clamp(tl.load(indices_of(order_ptr, A, batch, A.grid_rows) + tile_m), A.grid_rows - 1)
    row = block_row * A.block_rows
    begin, end = csr_row_range(a_csr, A, batch, block_row)

    acc = new_accumulator(CONFIG, CONFIG.block_n)
    if end <= begin:
        for tile in range(CONFIG.tiles_per_program):
            store_tile(acc, overflow_ptr, out_ptr, batch, 0, row, column + tile * CONFIG.block_n, OUT, CONFIG)
    # The pipeliner runs the loads ahead of the stores, so each of the two keeps its own step and column.
    load_step = begin * STEPS
    load_column = column
    step = load_step
    k, a_slot = _locate_step(a_csr, A, batch, load_step, CONFIG)
    for _ in range((end - begin) * STEPS * CONFIG.tiles_per_program):
        acc = _mma_step(acc, a, b, batch, a_slot, row, load_column, k, A, B, CONFIG, PRECISION)
        is_last = load_step == end * STEPS - 1
        load_step = tl.where(is_last, begin * STEPS, load_step + 1)
        load_column += tl.where(is_last, CONFIG.block_n, 0)
        k, a_slot = _locate_step(a_csr, A, batch, load_step, CONFIG)
        step += 1
        if step == end * STEPS:
            store_tile(acc, overflow_ptr, out_ptr, batch, 0, row, column, OUT, CONFIG)
            acc = new_accumulator(CONFIG, CONFIG.block_n)
            step = begin * STEPS
            column += CONFIG.block_n


@triton.jit
def _locate_step(a_csr: tl.tuple, A: tl.constexpr, batch: tl.tensor, step: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The first column and the slot of the tile of A at a step of the main loop.

    The loops call this one step ahead. If a tile's load depends directly on an index load, Triton's pipeliner gives
    half of the stages to the index load. It gives none to an index that is carried over from the previous iteration.
    """
    STEPS: tl.constexpr = A.block_columns // CONFIG.block_k
    position = tl.minimum(step // STEPS, A.capacity - 1)
    k = csr_column(a_csr, A, batch, position) * A.block_columns + step % STEPS * CONFIG.block_k
    return k, csr_slot(a_csr, A, batch, position)


@triton.jit
def _mma_step(
    acc: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    batch: tl.tensor,
    a_slot: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    k: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    CONFIG: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Loads a tile of the sparse A and one of the dense B, and adds their product to `acc`."""
    a_tile = load_tile(a, A, panel_index(A, batch, a_slot), row, k, CONFIG.block_m, CONFIG.block_k)
    b_tile = load_tile(b, B, panel_index(B, batch, 0), column, k, CONFIG.block_n, CONFIG.block_k)
    return mma(acc, a_tile, b_tile, A, B, CONFIG, PRECISION)


@triton.jit
def _add_spgemm(
    acc: tl.tensor,
    a: tl.tensor,
    a_csr: tl.tuple,
    b: tl.tensor,
    b_csr: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    a_position: tl.tensor,
    a_end: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    CONFIG: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Accumulates the products of the blocks that have the same column in a block row of A and a block row of B.

    The two sorted block rows are intersected one window at a time. The matches become two bit sets in which the n-th
    set bits belong together, so the inner loop has no branch and its loads can be pipelined.
    """
    STEPS: tl.constexpr = A.block_columns // CONFIG.block_k
    lanes = tl.arange(0, WINDOW)
    a_columns_ptr = indices_of(a_csr[1], A, batch, A.capacity) + lanes
    b_columns_ptr = indices_of(b_csr[1], B, batch, B.capacity) + lanes
    b_position, b_end = csr_row_range(b_csr, B, batch, column // B.block_rows)
    while (a_position < a_end) & (b_position < b_end):
        in_a = a_position + lanes < a_end
        in_b = b_position + lanes < b_end
        a_columns = tl.load(a_columns_ptr + a_position, mask=in_a, other=0)
        b_columns = tl.load(b_columns_ptr + b_position, mask=in_b, other=0)
        matches = ((a_columns[:, None] == b_columns[None, :]) & in_a[:, None] & in_b[None, :]).to(tl.int32)
        a_hits = tl.max(matches, 1)
        a_bits = tl.sum(a_hits.to(tl.int64) << lanes)
        b_bits = tl.sum(tl.max(matches, 0).to(tl.int64) << lanes)
        a_slot = csr_slot(a_csr, A, batch, a_position + lowest_bit(a_bits))
        b_slot = csr_slot(b_csr, B, batch, b_position + lowest_bit(b_bits))
        for step in range(tl.sum(a_hits) * STEPS):
            k = step % STEPS * CONFIG.block_k
            if A.partial_columns:
                k += csr_column(a_csr, A, batch, a_position + lowest_bit(a_bits)) * A.block_columns
            a_tile = load_tile(a, A, panel_index(A, batch, a_slot), row, k, CONFIG.block_m, CONFIG.block_k)
            b_tile = load_tile(b, B, panel_index(B, batch, b_slot), column, k, CONFIG.block_n, CONFIG.block_k)
            acc = mma(acc, a_tile, b_tile, A, B, CONFIG, PRECISION)
            is_done = tl.where(step % STEPS == STEPS - 1, 1, 0)
            a_bits &= a_bits - is_done
            b_bits &= b_bits - is_done
            a_slot = csr_slot(a_csr, A, batch, a_position + lowest_bit(a_bits))
            b_slot = csr_slot(b_csr, B, batch, b_position + lowest_bit(b_bits))
        a_last = csr_column(a_csr, A, batch, tl.minimum(a_position + WINDOW, a_end) - 1)
        b_last = csr_column(b_csr, B, batch, tl.minimum(b_position + WINDOW, b_end) - 1)
        a_position += tl.where(a_last <= b_last, WINDOW, 0)
        b_position += tl.where(b_last <= a_last, WINDOW, 0)
    return acc
