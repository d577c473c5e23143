"""The stored blocks of a product of dense matrices. `jbs_kernels.product` has the conventions."""

import triton
import triton.language as tl

from jbs_kernels.access import inside, line_slot, load_tile, offsets, panel_index, poisoned, slot_corner, table_of
from jbs_kernels.product import add_product, finished, zeros


@triton.jit
def sample_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out_order: tl.tuple,
    groups: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    TILES: tl.constexpr,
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
    DOWN: tl.constexpr = OUT.block_rows // TILES.rows
    ACROSS: tl.constexpr = max(OUT.block_columns // TILES.columns, 1)
    program = tl.program_id(0)
    top = program // ACROSS % DOWN * TILES.rows
    left = program % ACROSS * TILES.columns
    group = program // (DOWN * ACROSS) % GROUPS
    result = program // (DOWN * ACROSS * GROUPS)  # the split, then the matrix
    origin = result % MATRICES * SUMMED
    first = group
    last = group
    if groups is not None:
        first = tl.load(table_of(groups[0], OUT, origin, GROUPS) + group)
        last = tl.load(table_of(groups[1], OUT, origin, GROUPS) + group)
    if (first < 0) | (first >= OUT.capacity):
        return

    pointers = (a, b, out_order, overflow_ptr, out_ptr)
    work = (result, first, last, top, left)
    HALF: tl.constexpr = TILES.columns // 2
    if TILES.halves:
        if (last - first) * OUT.block_columns < HALF:
            _sample(pointers, work, A, B, OUT, TILES, HALF, SUMMED, MATRICES, PRECISION)
        else:
            _sample(pointers, work, A, B, OUT, TILES, TILES.columns, SUMMED, MATRICES, PRECISION)
    else:
        _sample(pointers, work, A, B, OUT, TILES, TILES.columns, SUMMED, MATRICES, PRECISION)


@triton.jit
def _sample(
    pointers: tl.tuple,
    work: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
    TILES: tl.constexpr,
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

    STEPS: tl.constexpr = (A.columns + TILES.depth - 1) // TILES.depth
    SHARE: tl.constexpr = (SUMMED * STEPS + TILES.splits - 1) // TILES.splits
    begin = result // MATRICES * SHARE
    total = zeros(TILES, COLUMNS)
    for step in range(begin, tl.where(is_used, tl.minimum(begin + SHARE, SUMMED * STEPS), begin)):
        batch = origin
        k = step * TILES.depth
        if SUMMED > 1:
            batch += step // STEPS
            k = step % STEPS * TILES.depth
        x = load_tile(a, A, panel_index(A, batch, 0), row, k, TILES.rows, TILES.depth)
        if B.tma:
            y = load_tile(b, B, panel_index(B, batch, 0), column + left, k, COLUMNS, TILES.depth)
        else:
            ks = k + tl.arange(0, TILES.depth)[None, :]
            tile_ptr = b + offsets(B, panel_index(B, batch, 0), columns[:, None], ks)
            y = tl.load(tile_ptr, mask=is_member[:, None] & inside(B, columns[:, None], ks), other=0.0)
        total = add_product(total, x, y, A, B, TILES, PRECISION)

    slots = line_slot(out_order, OUT, origin, places)
    down = tl.arange(0, TILES.rows)[:, None]
    tile = tl.where(inside(OUT, row + down, columns[None, :]), finished(total, TILES), 0.0)
    out_tile_ptr = out_ptr + offsets(OUT, (result * OUT.capacity + slots)[None, :], top + down, across[None, :])
    tl.store(out_tile_ptr, poisoned(tile, overflow_ptr, result % MATRICES), mask=is_member[None, :])
