"""Grouped GEMM, in which each group of rows has a weight matrix of its own, and the gradient of those weights.

Each program computes one tile. A group's first tile starts at the group's first row, so no tile spans two groups. The
number of tiles is then known only on the device, so the grid is sized for the most that there can be. `metadata[0]`
holds the group bounds, which never decrease and never exceed the number of rows. `jbs_kernels.common.gemm` states the
conventions of all GEMM kernels.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import in_bounds, indices_of, load_tile, offsets, panel_index
from jbs_kernels.common.gemm import mma, new_accumulator, store_tile, swizzled_tile, undo_swap_ab


@triton.jit
def group_bounds(
    metadata: tl.tuple, batch: tl.tensor, group: tl.tensor, LENGTH: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """The rows at which a group begins and ends. Each matrix has `LENGTH` bounds."""
    bounds_ptr = indices_of(metadata[0], SPEC.a, batch, LENGTH) + group
    return tl.load(bounds_ptr), tl.load(bounds_ptr + 1)


@triton.jit
def product_tile(program: tl.tensor, metadata: tl.tuple, SPEC: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Maps a program to its matrix, group, first row, first column and the group's end, which is 0 if it has no tile.

    The rows that are in no group count as one extra group. `metadata[1]` holds the number of tile rows before each
    group, and is binary-searched for the program's group. Within a group, an L2 swizzle makes programs that run at the
    same time cover `CONFIG.swizzle` tile rows, so that each tile of the weights is reused while it is in L2.
    """
    WIDTH: tl.constexpr = CONFIG.block_n * CONFIG.num_ctas
    TILES_N: tl.constexpr = (SPEC.out.columns + WIDTH - 1) // WIDTH
    STEPS: tl.constexpr = SPEC.search_steps
    matrix, tile = program // (SPEC.max_tiles_m * TILES_N), program % (SPEC.max_tiles_m * TILES_N)
    first_tiles_ptr = indices_of(metadata[1], SPEC.a, matrix, SPEC.groups + 2)
    tile_m, group = tile // TILES_N, tile * 0
    for step in tl.static_range(STEPS):
        candidate = tl.minimum(group + (1 << (STEPS - 1 - step)), SPEC.groups)
        group = tl.where(tl.load(first_tiles_ptr + candidate) <= tile_m, candidate, group)
    first_tile, end_tile = tl.load(first_tiles_ptr + group), tl.load(first_tiles_ptr + group + 1)
    begin, end = group_bounds(metadata, matrix, group, SPEC.groups + 2, SPEC)
    tile = tl.where(tile_m < end_tile, tile - first_tile * TILES_N, 0)
    swizzle_start = tile // (CONFIG.swizzle * TILES_N) * CONFIG.swizzle
    swizzle_height = tl.maximum(tl.minimum(end_tile - first_tile - swizzle_start, CONFIG.swizzle), 1)
    tile -= swizzle_start * TILES_N
    row = begin + (swizzle_start + tile % swizzle_height) * CONFIG.block_m
    return matrix, group, row, tile // swizzle_height * WIDTH, tl.where(tile_m < end_tile, end, 0)


@triton.jit
def dw_tile(program: tl.tensor, metadata: tl.tuple, SPEC: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Maps a program of the weight gradient to its matrix, group, first row and first column.

    `metadata[1]` lists each matrix's groups from the largest to the smallest, so that the longest tiles start first.
    """
    sorted_index, tile_m, column = swizzled_tile(program, SPEC.out, CONFIG)
    return sorted_index // SPEC.groups, tl.load(metadata[1] + sorted_index), tile_m * CONFIG.block_m, column


@triton.jit
def ragged_dot_kernel(
    a_ptr: tl.tensor,
    b_source: tl.tensor,
    metadata: tl.tuple,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    PRECISION: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes one `[block_m, block_n]` tile of a group's rows times its weights. Rows in no group get zeros."""
    matrix, group, row, column, end = product_tile(tl.program_id(0), metadata, SPEC, CONFIG)
    if row < end:
        rows = row + tl.arange(0, CONFIG.block_m)[:, None]
        ks = tl.arange(0, CONFIG.block_k)[None, :]
        tile_ptr = a_ptr + offsets(SPEC.a, panel_index(SPEC.a, matrix, 0), tl.minimum(rows, end - 1), ks)
        b_panel = panel_index(SPEC.b, matrix, 0) * SPEC.groups + group
        acc = new_accumulator(CONFIG, CONFIG.block_n)
        for step in range(tl.where(group < SPEC.groups, tl.cdiv(SPEC.a.columns, CONFIG.block_k), 0)):
            k = step * CONFIG.block_k
            a_tile = tl.load(tile_ptr + k, mask=in_bounds(SPEC.a, rows, k + ks), other=0.0)
            b_tile = load_tile(b_source, SPEC.b, b_panel, column, k, CONFIG.block_n, CONFIG.block_k)
            acc = mma(acc, a_tile, b_tile, SPEC.a, SPEC.b, CONFIG, PRECISION)
        columns = column + tl.arange(0, CONFIG.block_n)[None, :]
        mask = (rows < end) & in_bounds(SPEC.out, rows, columns)
        tl.store(out_ptr + offsets(SPEC.out, matrix, rows, columns), undo_swap_ab(acc, CONFIG), mask=mask)


@triton.jit
def _load_until(
    x_ptr: tl.tensor, X: tl.constexpr, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Loads a tile, with zeros in the columns from `end` on."""
    tile_ptr = x_ptr + offsets(X, panel_index(X, batch, 0), rows, columns)
    return tl.load(tile_ptr, mask=(columns < end) & in_bounds(X, rows, columns), other=0.0)


@triton.jit
def ragged_dot_dw_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    metadata: tl.tuple,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    PRECISION: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes one `[block_m, block_n]` tile of a group's weight gradient, `x.T @ y` over the group's rows.

    A is `x.T` and B is `y.T`, so a group is a range of their columns, which is the K axis of this GEMM.
    """
    matrix, group, row, column = dw_tile(tl.program_id(0), metadata, SPEC, CONFIG)
    rows = row + tl.arange(0, CONFIG.block_m)[:, None]
    columns = column + tl.arange(0, CONFIG.block_n)[:, None]
    acc = new_accumulator(CONFIG, CONFIG.block_n)
    for batch_offset in range(SPEC.summed):
        batch = matrix * SPEC.summed + batch_offset
        begin, end = group_bounds(metadata, batch, group, SPEC.groups + 1, SPEC)
        for k in range(begin, end, CONFIG.block_k):
            ks = k + tl.arange(0, CONFIG.block_k)[None, :]
            a_tile = _load_until(a_ptr, SPEC.a, batch, rows, ks, end)
            b_tile = _load_until(b_ptr, SPEC.b, batch, columns, ks, end)
            acc = mma(acc, a_tile, b_tile, SPEC.a, SPEC.b, CONFIG, PRECISION)
    store_tile(acc, None, out_ptr, matrix * SPEC.groups + group, 0, row, column, SPEC.out, CONFIG)
