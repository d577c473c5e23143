"""A stable counting sort of the assignments by expert. Each program takes `CONFIG.block` of a list's `LENGTH`.

An assignment's key is its expert, or `EXPERTS` if that is out of range. There are `CONFIG.bins` possible keys.
"""

import triton
import triton.language as tl


@triton.jit
def _block(experts_ptr: tl.tensor, LENGTH: tl.constexpr, EXPERTS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """This program's list, its block's number in that list, and its keys. Those past the end are the greatest."""
    BLOCKS: tl.constexpr = (LENGTH + CONFIG.block - 1) // CONFIG.block
    batch, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    positions = block * CONFIG.block + tl.arange(0, CONFIG.block)
    experts = tl.load(experts_ptr + batch * LENGTH + positions, positions < LENGTH, EXPERTS)
    return batch, block, tl.where((experts >= 0) & (experts < EXPERTS), experts, EXPERTS)


@triton.jit
def count_experts_kernel(
    experts_ptr: tl.tensor, counts_ptr: tl.tensor, LENGTH: tl.constexpr, EXPERTS: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """Stores the histogram of each block's keys."""
    counts = tl.histogram(_block(experts_ptr, LENGTH, EXPERTS, CONFIG)[2], CONFIG.bins)
    tl.store(counts_ptr + tl.program_id(0).to(tl.int64) * CONFIG.bins + tl.arange(0, CONFIG.bins), counts)


@triton.jit
def sort_experts_kernel(
    experts_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    order_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    LENGTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Stores each expert's first row, each row's assignment and each assignment's row.

    `counts_ptr` has the histograms, or is None if a list is one block.
    """
    BLOCKS: tl.constexpr = (LENGTH + CONFIG.block - 1) // CONFIG.block
    batch, block, keys = _block(experts_ptr, LENGTH, EXPERTS, CONFIG)
    bins, lanes = tl.arange(0, CONFIG.bins), tl.arange(0, CONFIG.block)
    if counts_ptr is None:
        own = tl.histogram(keys, CONFIG.bins)
        earlier, totals = own * 0, own
    else:
        blocks, first_ptr = tl.arange(0, CONFIG.blocks)[:, None], counts_ptr + batch * BLOCKS * CONFIG.bins
        counts = tl.load(first_ptr + blocks * CONFIG.bins + bins, (blocks < BLOCKS) & (bins < EXPERTS + 1), 0)
        own = tl.load(first_ptr + block * CONFIG.bins + bins)
        earlier, totals = tl.sum(tl.where(blocks < block, counts, 0), 0), tl.sum(counts, 0)
    bounds = tl.cumsum(totals, 0) - totals
    tl.store(bounds_ptr + batch * (EXPERTS + 1) + bins, bounds, (bins <= EXPERTS) & (block == 0))
    # Once the block is sorted, all its assignments to one expert are the same distance from their rows.
    distances = bounds + earlier - (tl.cumsum(own, 0) - own)
    entries = tl.sort(keys * CONFIG.block + lanes)
    rows = lanes + tl.gather(distances, entries // CONFIG.block, 0)
    positions = block * CONFIG.block + entries % CONFIG.block
    tl.store(order_ptr + batch * LENGTH + rows, positions, positions < LENGTH)
    tl.store(rows_ptr + batch * LENGTH + positions, rows, positions < LENGTH)
