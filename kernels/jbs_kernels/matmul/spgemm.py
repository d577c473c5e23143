"""Sparse @ sparse where many blocks meet. `jbs_kernels.product` has the conventions."""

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
from jbs_kernels.common.gemm import add_product, new_accumulator, store_tile
from jbs_kernels.matmul.bit_sets import WINDOW, lowest_bit, popcount


@triton.jit
def spgemm_kernel(
    a: tl.tensor,
    a_csr: tl.tuple,
    b: tl.tensor,
    b_slots_ptr: tl.tensor,
    out_coordinates: tl.tuple,
    groups: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    GROUPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program computes two blocks in one row of the result, and reads each block of A once for both.

    That saves traffic from L2, which sets the speed of small blocks. A tile is a whole block, and k is
    not ragged. `b_slots` is B's grid of slots, and `groups` holds each program's two slots.
    """
    batch = tl.program_id(0) // GROUPS
    group = tl.program_id(0) % GROUPS
    first = tl.load(indices_of(groups[0], OUT, batch, GROUPS) + group)
    if (first < 0) | (first >= OUT.capacity):
        return
    second = clamp(tl.load(indices_of(groups[1], OUT, batch, GROUPS) + group), OUT.capacity - 1)
    row, first_column, is_used = slot_corner(out_coordinates, OUT, batch, first)
    second_column = slot_corner(out_coordinates, OUT, batch, second)[1]
    b_slots_ptr = indices_of(b_slots_ptr, B, batch, B.grid_rows * B.grid_columns)
    first_ptr = b_slots_ptr + first_column // B.block_rows * B.grid_columns
    second_ptr = b_slots_ptr + second_column // B.block_rows * B.grid_columns

    first_total = new_accumulator(CONFIG, CONFIG.block_n)
    second_total = new_accumulator(CONFIG, CONFIG.block_n)
    lanes = tl.arange(0, WINDOW)
    begin, end = csr_row_range(a_csr, A, batch, row // A.block_rows)
    for start in range(begin, tl.where(is_used, end, begin), WINDOW):
        ks = csr_column(a_csr, A, batch, tl.minimum(start + lanes, end - 1))
        candidates = (start + lanes < end).to(tl.int64) << lanes
        first_bits = tl.sum(tl.where(tl.load(first_ptr + ks) >= 0, candidates, 0))
        second_bits = tl.sum(tl.where((tl.load(second_ptr + ks) >= 0) & (second != first), candidates, 0))
        # Loads behind a branch are not pipelined, so the blocks that both results need get a loop of their own.
        window = (a, a_csr, b, batch, start)
        both = first_bits & second_bits
        first_bits ^= both
        second_bits ^= both
        first_total, second_total = _add_blocks(
            first_total, second_total, first_ptr, second_ptr, both, window, A, B, CONFIG, PRECISION, True
        )
        # The rest take turns in one more loop, which compiles faster than a loop for each.
        for turn in range(2):
            slots_ptr = first_ptr if turn == 0 else second_ptr
            bits = first_bits if turn == 0 else second_bits
            total = new_accumulator(CONFIG, CONFIG.block_n)
            total = _add_blocks(total, total, slots_ptr, slots_ptr, bits, window, A, B, CONFIG, PRECISION, False)[0]
            if turn == 0:
                first_total += total
            else:
                second_total += total
    for _ in range(tl.where(second == first, 1, 2)):
        store_tile(first_total, overflow_ptr, out_ptr, batch, first, row, first_column, OUT, CONFIG)
        first_total = second_total
        first = second
        first_column = second_column


@triton.jit
def _add_blocks(
    total: tl.tensor,
    other_total: tl.tensor,
    slots_ptr: tl.tensor,
    other_slots_ptr: tl.tensor,
    bits: tl.tensor,
    window: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    CONFIG: tl.constexpr,
    PRECISION: tl.constexpr,
    BOTH: tl.constexpr,
) -> tl.tuple:
    """Adds the blocks of A that `bits` picks from a window, times those of one line of B, or of `BOTH`."""
    a, a_csr, b, batch, start = window
    a_slot, slot, other_slot = _next_slots(a_csr, A, batch, start + lowest_bit(bits), slots_ptr, other_slots_ptr)
    for _ in range(popcount(bits)):
        x = load_tile(a, A, panel_index(A, batch, a_slot), 0, 0, CONFIG.block_m, CONFIG.block_k)
        y = load_tile(b, B, panel_index(B, batch, slot), 0, 0, CONFIG.block_n, CONFIG.block_k)
        total = add_product(total, x, y, A, B, CONFIG, PRECISION)
        if BOTH:
            y = load_tile(b, B, panel_index(B, batch, other_slot), 0, 0, CONFIG.block_n, CONFIG.block_k)
            other_total = add_product(other_total, x, y, A, B, CONFIG, PRECISION)
        bits &= bits - 1
        a_slot, slot, other_slot = _next_slots(a_csr, A, batch, start + lowest_bit(bits), slots_ptr, other_slots_ptr)
    return total, other_total


@triton.jit
def _next_slots(
    a_csr: tl.tuple,
    A: tl.constexpr,
    batch: tl.tensor,
    place: tl.tensor,
    slots_ptr: tl.tensor,
    other_slots_ptr: tl.tensor,
) -> tl.tuple:
    k = csr_column(a_csr, A, batch, place)
    return csr_slot(a_csr, A, batch, place), tl.load(slots_ptr + k), tl.load(other_slots_ptr + k)
