"""SpGEMM for operands with many matching blocks, where each program computes a pair of output blocks.

`spmm_kernel` computes the other products of two sparse matrices. `jbs_kernels.common.gemm` states the conventions of
all GEMM kernels.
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
from jbs_kernels.common.gemm import mma, new_accumulator, store_tile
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
    """Each program computes two blocks in one block row of the result, and loads a block of A once if both need it.

    That saves L2 traffic, which limits the speed with small blocks. A tile must be a whole block, and K must be a
    multiple of the block size. `b_slots_ptr` is B's slot map, which holds a slot or -1 for each block of the grid.
    `groups` holds each program's first and second output slot, which are equal if it has only one block.
    """
    batch = tl.program_id(0) // GROUPS
    group = tl.program_id(0) % GROUPS
    first_slot = tl.load(indices_of(groups[0], OUT, batch, GROUPS) + group)
    if (first_slot < 0) | (first_slot >= OUT.capacity):
        return
    second_slot = clamp(tl.load(indices_of(groups[1], OUT, batch, GROUPS) + group), OUT.capacity - 1)
    row, first_column, is_used = block_origin(out_coordinates, OUT, batch, first_slot)
    second_column = block_origin(out_coordinates, OUT, batch, second_slot)[1]
    b_slots_ptr = indices_of(b_slots_ptr, B, batch, B.grid_rows * B.grid_columns)
    first_ptr = b_slots_ptr + first_column // B.block_rows * B.grid_columns
    second_ptr = b_slots_ptr + second_column // B.block_rows * B.grid_columns

    first_acc = new_accumulator(CONFIG, CONFIG.block_n)
    second_acc = new_accumulator(CONFIG, CONFIG.block_n)
    lanes = tl.arange(0, WINDOW)
    begin, end = csr_row_range(a_csr, A, batch, row // A.block_rows)
    for start in range(begin, tl.where(is_used, end, begin), WINDOW):
        ks = csr_column(a_csr, A, batch, tl.minimum(start + lanes, end - 1))
        candidates = (start + lanes < end).to(tl.int64) << lanes
        first_bits = tl.sum(tl.where(tl.load(first_ptr + ks) >= 0, candidates, 0))
        second_bits = tl.sum(tl.where((tl.load(second_ptr + ks) >= 0) & (second_slot != first_slot), candidates, 0))
        # Loads behind a branch are not pipelined, so the blocks that both outputs need get a loop of their own.
        window = (a, a_csr, b, batch, start)
        both = first_bits & second_bits
        first_bits ^= both
        second_bits ^= both
        first_acc, second_acc = _add_blocks(
            first_acc, second_acc, first_ptr, second_ptr, both, window, A, B, CONFIG, PRECISION, True
        )
        # The blocks that only one output needs share a second loop, which compiles faster than a loop for each output.
        for which in range(2):
            slots_ptr = first_ptr if which == 0 else second_ptr
            bits = first_bits if which == 0 else second_bits
            acc = new_accumulator(CONFIG, CONFIG.block_n)
            acc = _add_blocks(acc, acc, slots_ptr, slots_ptr, bits, window, A, B, CONFIG, PRECISION, False)[0]
            if which == 0:
                first_acc += acc
            else:
                second_acc += acc
    for _ in range(tl.where(second_slot == first_slot, 1, 2)):
        store_tile(first_acc, overflow_ptr, out_ptr, batch, first_slot, row, first_column, OUT, CONFIG)
        first_acc = second_acc
        first_slot = second_slot
        first_column = second_column


@triton.jit
def _add_blocks(
    acc: tl.tensor,
    other_acc: tl.tensor,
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
    """Accumulates the products of the blocks of A that `bits` selects from a window with their matches in B.

    `slots_ptr` points to one block row of B's slot map. With `BOTH`, the same blocks of A are also multiplied by the
    block row at `other_slots_ptr`, into `other_acc`.
    """
    a, a_csr, b, batch, start = window
    a_slot, slot, other_slot = _next_slots(a_csr, A, batch, start + lowest_bit(bits), slots_ptr, other_slots_ptr)
    for _ in range(popcount(bits)):
        a_tile = load_tile(a, A, panel_index(A, batch, a_slot), 0, 0, CONFIG.block_m, CONFIG.block_k)
        b_tile = load_tile(b, B, panel_index(B, batch, slot), 0, 0, CONFIG.block_n, CONFIG.block_k)
        acc = mma(acc, a_tile, b_tile, A, B, CONFIG, PRECISION)
        if BOTH:
            b_tile = load_tile(b, B, panel_index(B, batch, other_slot), 0, 0, CONFIG.block_n, CONFIG.block_k)
            other_acc = mma(other_acc, a_tile, b_tile, A, B, CONFIG, PRECISION)
        bits &= bits - 1
        a_slot, slot, other_slot = _next_slots(a_csr, A, batch, start + lowest_bit(bits), slots_ptr, other_slots_ptr)
    return acc, other_acc


@triton.jit
def _next_slots(
    a_csr: tl.tuple,
    A: tl.constexpr,
    batch: tl.tensor,
    position: tl.tensor,
    slots_ptr: tl.tensor,
    other_slots_ptr: tl.tensor,
) -> tl.tuple:
    """The slot of the block of A at `position`, and the slots of its matches in two block rows of B."""
    k = csr_column(a_csr, A, batch, position)
    return csr_slot(a_csr, A, batch, position), tl.load(slots_ptr + k), tl.load(other_slots_ptr + k)
