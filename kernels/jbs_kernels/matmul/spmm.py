"""Products whose first operand is sparse. `jbs_kernels.product` has the conventions."""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    clamp,
    csr_column,
    csr_row_range,
    csr_slot,
    indices_of,
    load_tile,
    panel_index,
    slot_corner,
)
from jbs_kernels.common.gemm import add_product, new_accumulator, store_tile, swizzled_tile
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
    """One program computes one `rows` x `columns` tile of the result. B and the result may be sparse.

    It walks along one block row of A, `depth` columns at a time. The traffic from L2 sets the speed
    of small blocks, so against a dense B the tile is as wide as the registers allow.
    The slots of a sparse result are taken in the given `order`, if there is one.
    """
    program = tl.program_id(0)
    if OUT.sparse:
        DOWN: tl.constexpr = OUT.block_rows // CONFIG.block_m
        ACROSS: tl.constexpr = OUT.block_columns // CONFIG.block_n
        slot = program // (DOWN * ACROSS) % OUT.capacity
        matrix = program // (DOWN * ACROSS * OUT.capacity)
        if order_ptr is not None:
            slot = clamp(tl.load(indices_of(order_ptr, OUT, matrix * SUMMED, OUT.capacity) + slot), OUT.capacity - 1)
        row, column, is_used = slot_corner(out_coordinates, OUT, matrix * SUMMED, slot)
        row += program // ACROSS % DOWN * CONFIG.block_m
        column += program % ACROSS * CONFIG.block_n
    else:
        matrix, row, column = swizzled_tile(program, OUT, CONFIG)
        row *= CONFIG.block_m
        slot = 0
        is_used = True

    total = new_accumulator(CONFIG, CONFIG.block_n)
    for term in range(SUMMED):
        batch = matrix * SUMMED + term
        begin, end = csr_row_range(a_csr, A, batch, row // A.block_rows)
        end = tl.where(is_used, end, begin)
        if B.sparse:
            total = _add_spgemm(total, a, a_csr, b, b_csr, batch, row, column, begin, end, A, B, CONFIG, PRECISION)
        else:
            STEPS: tl.constexpr = A.block_columns // CONFIG.block_k
            k, a_slot = locate(a_csr, A, batch, begin * STEPS, CONFIG)
            for step in range(begin * STEPS, end * STEPS):
                total = _add_step(total, a, b, batch, a_slot, row, column, k, A, B, CONFIG, PRECISION)
                k, a_slot = locate(a_csr, A, batch, step + 1, CONFIG)
    store_tile(total, overflow_ptr, out_ptr, matrix, slot, row, column, OUT, CONFIG)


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
    """`walk_kernel` for a dense B and result, where one program computes `repeats` tiles of a whole block row.

    A tile that fills a multiprocessor has no neighbour to hide its start behind. So one flat loop
    runs through all the tiles, and the next one is loading while the last is stored. Programs are
    then few and uneven, so they take the block rows in an `order` that puts the longest first.
    """
    STEPS: tl.constexpr = A.block_columns // CONFIG.block_k
    batch, turn, column = swizzled_tile(tl.program_id(0), OUT, CONFIG)
    line = clamp(tl.load(indices_of(order_ptr, A, batch, A.grid_rows) + turn), A.grid_rows - 1)
    row = line * A.block_rows
    begin, end = csr_row_range(a_csr, A, batch, line)

    total = new_accumulator(CONFIG, CONFIG.block_n)
    if end <= begin:
        for repeat in range(CONFIG.tiles_per_program):
            store_tile(total, overflow_ptr, out_ptr, batch, 0, row, column + repeat * CONFIG.block_n, OUT, CONFIG)
    # The pipeline runs the loads ahead of the stores, so each side keeps its own place.
    load_step = begin * STEPS
    load_column = column
    step = load_step
    k, a_slot = locate(a_csr, A, batch, load_step, CONFIG)
    for _ in range((end - begin) * STEPS * CONFIG.tiles_per_program):
        total = _add_step(total, a, b, batch, a_slot, row, load_column, k, A, B, CONFIG, PRECISION)
        is_last = load_step == end * STEPS - 1
        load_step = tl.where(is_last, begin * STEPS, load_step + 1)
        load_column += tl.where(is_last, CONFIG.block_n, 0)
        k, a_slot = locate(a_csr, A, batch, load_step, CONFIG)
        step += 1
        if step == end * STEPS:
            store_tile(total, overflow_ptr, out_ptr, batch, 0, row, column, OUT, CONFIG)
            total = new_accumulator(CONFIG, CONFIG.block_n)
            step = begin * STEPS
            column += CONFIG.block_n


@triton.jit
def locate(a_csr: tl.tuple, A: tl.constexpr, batch: tl.tensor, step: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The column and slot of A at a step of the walk.

    Loops call this a step early. Triton gives half its stages to a table read that a tile's load
    depends on directly, but none to one that is carried over from the last iteration.
    """
    STEPS: tl.constexpr = A.block_columns // CONFIG.block_k
    place = tl.minimum(step // STEPS, A.capacity - 1)
    k = csr_column(a_csr, A, batch, place) * A.block_columns + step % STEPS * CONFIG.block_k
    return k, csr_slot(a_csr, A, batch, place)


@triton.jit
def _add_step(
    total: tl.tensor,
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
    x = load_tile(a, A, panel_index(A, batch, a_slot), row, k, CONFIG.block_m, CONFIG.block_k)
    y = load_tile(b, B, panel_index(B, batch, 0), column, k, CONFIG.block_n, CONFIG.block_k)
    return add_product(total, x, y, A, B, CONFIG, PRECISION)


@triton.jit
def _add_spgemm(
    total: tl.tensor,
    a: tl.tensor,
    a_csr: tl.tuple,
    b: tl.tensor,
    b_csr: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    a_place: tl.tensor,
    a_end: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    CONFIG: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Adds the products of the blocks that meet in a block row of A and one of B.

    The two sorted lines are merged a window at a time. The matches become two bit sets, whose n-th
    bits belong together, so the inner loop has no branch and its loads can be pipelined.
    """
    STEPS: tl.constexpr = A.block_columns // CONFIG.block_k
    lanes = tl.arange(0, WINDOW)
    a_columns_ptr = indices_of(a_csr[1], A, batch, A.capacity) + lanes
    b_columns_ptr = indices_of(b_csr[1], B, batch, B.capacity) + lanes
    b_place, b_end = csr_row_range(b_csr, B, batch, column // B.block_rows)
    while (a_place < a_end) & (b_place < b_end):
        in_a = a_place + lanes < a_end
        in_b = b_place + lanes < b_end
        a_columns = tl.load(a_columns_ptr + a_place, mask=in_a, other=0)
        b_columns = tl.load(b_columns_ptr + b_place, mask=in_b, other=0)
        meet = ((a_columns[:, None] == b_columns[None, :]) & in_a[:, None] & in_b[None, :]).to(tl.int32)
        a_hits = tl.max(meet, 1)
        a_bits = tl.sum(a_hits.to(tl.int64) << lanes)
        b_bits = tl.sum(tl.max(meet, 0).to(tl.int64) << lanes)
        a_slot = csr_slot(a_csr, A, batch, a_place + lowest_bit(a_bits))
        b_slot = csr_slot(b_csr, B, batch, b_place + lowest_bit(b_bits))
        for step in range(tl.sum(a_hits) * STEPS):
            k = step % STEPS * CONFIG.block_k
            if A.partial_columns:
                k += csr_column(a_csr, A, batch, a_place + lowest_bit(a_bits)) * A.block_columns
            x = load_tile(a, A, panel_index(A, batch, a_slot), row, k, CONFIG.block_m, CONFIG.block_k)
            y = load_tile(b, B, panel_index(B, batch, b_slot), column, k, CONFIG.block_n, CONFIG.block_k)
            total = add_product(total, x, y, A, B, CONFIG, PRECISION)
            is_done = tl.where(step % STEPS == STEPS - 1, 1, 0)
            a_bits &= a_bits - is_done
            b_bits &= b_bits - is_done
            a_slot = csr_slot(a_csr, A, batch, a_place + lowest_bit(a_bits))
            b_slot = csr_slot(b_csr, B, batch, b_place + lowest_bit(b_bits))
        a_last = csr_column(a_csr, A, batch, tl.minimum(a_place + WINDOW, a_end) - 1)
        b_last = csr_column(b_csr, B, batch, tl.minimum(b_place + WINDOW, b_end) - 1)
        a_place += tl.where(a_last <= b_last, WINDOW, 0)
        b_place += tl.where(b_last <= a_last, WINDOW, 0)
    return total
