"""Walks the inverted selection: a chunk's pairs, sorted by their block, with the tokens in order within each block.

Every program takes a slice of equal length, so a block that all tokens select is spread over many programs. The pairs
of one block within a slice are a run. A run that starts a block adds to the block's sums. One that continues a block
from the slice before writes a carry, and `selected_carries_kernel` adds the carries in order. No sum needs an atomic.

The float32 sums have `[block, width]` entries for each block, and then as many for each slice's carry.
"""

import triton
import triton.language as tl


@triton.jit
def slice_bounds(blocks_ptr: tl.tensor, index: tl.tensor, SEL: tl.constexpr) -> tl.tuple:
    """Where a slice's pairs begin and end. The unused slots come last, and are left out."""
    begin = index * SEL.slice_pairs
    places = begin + tl.arange(0, SEL.slice_pairs)
    blocks = tl.load(blocks_ptr + places, places < SEL.pairs, SEL.all_blocks)
    return begin, begin + tl.sum((blocks < SEL.all_blocks).to(tl.int32))


@triton.jit
def run_at(blocks_ptr: tl.tensor, begin: tl.tensor, stop: tl.tensor, SEL: tl.constexpr) -> tl.tuple:
    """The block of the run that starts at `begin`, and the run's end."""
    places, block = begin + tl.arange(0, SEL.slice_pairs), tl.load(blocks_ptr + begin)
    return block, begin + tl.sum((tl.load(blocks_ptr + places, places < stop, -1) == block).to(tl.int32))


@triton.jit
def _continues(blocks_ptr: tl.tensor, place: tl.tensor, block: tl.tensor) -> tl.tensor:
    return tl.load(blocks_ptr + place - 1, place > 0, -1) == block


@triton.jit
def add_run(
    sums_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    run: tl.tuple,
    offsets: tl.tensor,
    exists: tl.tensor,
    values: tl.tensor,
    SEL: tl.constexpr,
) -> None:
    """Adds `values` to some of a block's sums. `run` is the block and the place where the run begins."""
    block, begin = run
    is_carry = _continues(blocks_ptr, begin, block)
    row = tl.where(is_carry, SEL.all_blocks + begin // SEL.slice_pairs, block)
    pointers = sums_ptr + row.to(tl.int64) * (SEL.block * SEL.width) + offsets
    tl.store(pointers, tl.load(pointers, exists & ~is_carry, 0.0) + values, exists)


@triton.jit
def selected_carries_kernel(
    blocks_ptr: tl.tensor, sums_ptr: tl.tensor, SEL: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """The slice with a block's first carry adds all of them, `block_m` at a time. A program takes `block_n` entries."""
    SIZE: tl.constexpr = SEL.block * SEL.width
    PARTS: tl.constexpr = (SIZE + CONFIG.block_n - 1) // CONFIG.block_n
    index = tl.program_id(0) // PARTS
    offsets = tl.program_id(0) % PARTS * CONFIG.block_n + tl.arange(0, CONFIG.block_n)
    begin = index * SEL.slice_pairs
    block = tl.load(blocks_ptr + begin)
    is_first = _continues(blocks_ptr, begin, block) & ~_continues(blocks_ptr, begin - SEL.slice_pairs, block)
    if is_first & (block < SEL.all_blocks):
        pointers = sums_ptr + block.to(tl.int64) * SIZE + offsets
        acc, found = tl.load(pointers, offsets < SIZE), tl.full((), CONFIG.block_m, tl.int32)
        while found == CONFIG.block_m:
            slices = index + tl.arange(0, CONFIG.block_m)
            is_own = tl.load(blocks_ptr + slices * SEL.slice_pairs, slices < SEL.slices, -1) == block
            carries = sums_ptr + (SEL.all_blocks + slices.to(tl.int64))[:, None] * SIZE + offsets[None, :]
            acc += tl.sum(tl.load(carries, is_own[:, None] & (offsets < SIZE)[None, :], 0.0), 0)
            found, index = tl.sum(is_own.to(tl.int32)), index + CONFIG.block_m
        tl.store(pointers, acc, offsets < SIZE)


@triton.jit
def selected_segment_sum_kernel(
    inverted: tl.tuple, partials_ptr: tl.tensor, sums_ptr: tl.tensor, SEL: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """Adds each pair's partial gradient to its key's sums. A program takes `block_n` columns of one slice."""
    PARTS: tl.constexpr = (SEL.width + CONFIG.block_n - 1) // CONFIG.block_n
    blocks_ptr, pairs_ptr = inverted
    columns = tl.program_id(0) % PARTS * CONFIG.block_n + tl.arange(0, CONFIG.block_n)
    begin, stop = slice_bounds(blocks_ptr, tl.program_id(0) // PARTS, SEL)
    while begin < stop:
        key, end = run_at(blocks_ptr, begin, stop, SEL)
        acc = tl.zeros((CONFIG.block_m, CONFIG.block_n), tl.float32)
        places = begin + tl.arange(0, CONFIG.block_m)[:, None]
        pairs = tl.load(pairs_ptr + places, places < end, -1)
        for _ in range(begin, end, CONFIG.block_m):
            pointers = partials_ptr + pairs.to(tl.int64) * SEL.width + columns[None, :]
            partials = tl.load(pointers, (pairs >= 0) & (columns < SEL.width)[None, :], 0.0)
            places += CONFIG.block_m
            pairs = tl.load(pairs_ptr + places, places < end, -1)
            acc += partials.to(tl.float32)
        add_run(sums_ptr, blocks_ptr, (key, begin), columns, columns < SEL.width, tl.sum(acc, 0), SEL)
        begin = end
