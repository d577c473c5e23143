"""Products of groups of rows, each with a matrix of its own, and the gradient of those matrices.

A program computes one tile. `jbs_kernels.product` has the conventions. Tiles of rows start where their group does, so
none spans two groups. Their number is known only on the device, so the grid has room for the most that there can be.
`tables` starts with the groups' bounds, which never fall and lie within the rows.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import in_bounds, indices_of, load_tile, offsets, panel_index
from jbs_kernels.common.gemm import add_product, finished, new_accumulator, store_tile, swizzled_tile


@triton.jit
def rows_of(tables: tl.tuple, batch: tl.tensor, group: tl.tensor, LENGTH: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Where a group begins and ends."""
    bounds_ptr = indices_of(tables[0], SPEC.a, batch, LENGTH) + group
    return tl.load(bounds_ptr), tl.load(bounds_ptr + 1)


@triton.jit
def tile_of_rows(program: tl.tensor, tables: tl.tuple, SPEC: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """A program's matrix, group, first row and first column, and the group's end, which is 0 for a spare program.

    The rows in no group count as one more group, and `tables[1]` has the number of tiles before each. Programs that
    run together cover `band` rows of tiles, so that each tile of the group's matrix is used again while it is in L2.
    """
    WIDTH: tl.constexpr = CONFIG.block_n * CONFIG.num_ctas
    ACROSS: tl.constexpr = (SPEC.out.columns + WIDTH - 1) // WIDTH
    STEPS: tl.constexpr = SPEC.search_steps
    matrix, place = program // (SPEC.tile_rows * ACROSS), program % (SPEC.tile_rows * ACROSS)
    firsts_ptr = indices_of(tables[1], SPEC.a, matrix, SPEC.groups + 2)
    turn, group = place // ACROSS, place * 0
    for step in tl.static_range(STEPS):
        later = tl.minimum(group + (1 << (STEPS - 1 - step)), SPEC.groups)
        group = tl.where(tl.load(firsts_ptr + later) <= turn, later, group)
    first, last = tl.load(firsts_ptr + group), tl.load(firsts_ptr + group + 1)
    begin, end = rows_of(tables, matrix, group, SPEC.groups + 2, SPEC)
    place = tl.where(turn < last, place - first * ACROSS, 0)
    top = place // (CONFIG.swizzle * ACROSS) * CONFIG.swizzle
    height = tl.maximum(tl.minimum(last - first - top, CONFIG.swizzle), 1)
    place -= top * ACROSS
    row = begin + (top + place % height) * CONFIG.block_m
    return matrix, group, row, place // height * WIDTH, tl.where(turn < last, end, 0)


@triton.jit
def tile_of_sums(program: tl.tensor, tables: tl.tuple, SPEC: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """A program's matrix, group, first row and first column. `tables[1]` has the groups, from the largest down."""
    rank, turn, column = swizzled_tile(program, SPEC.out, CONFIG)
    return rank // SPEC.groups, tl.load(tables[1] + rank), turn * CONFIG.block_m, column


@triton.jit
def ragged_dot_kernel(
    a_ptr: tl.tensor,
    b_source: tl.tensor,
    tables: tl.tuple,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    PRECISION: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    matrix, group, row, column, end = tile_of_rows(tl.program_id(0), tables, SPEC, CONFIG)
    if row < end:
        rows = row + tl.arange(0, CONFIG.block_m)[:, None]
        depths = tl.arange(0, CONFIG.block_k)[None, :]
        tile_ptr = a_ptr + offsets(SPEC.a, panel_index(SPEC.a, matrix, 0), tl.minimum(rows, end - 1), depths)
        b_panel = panel_index(SPEC.b, matrix, 0) * SPEC.groups + group
        total = new_accumulator(CONFIG, CONFIG.block_n)
        for step in range(tl.where(group < SPEC.groups, tl.cdiv(SPEC.a.columns, CONFIG.block_k), 0)):
            k = step * CONFIG.block_k
            x = tl.load(tile_ptr + k, mask=in_bounds(SPEC.a, rows, k + depths), other=0.0)
            w = load_tile(b_source, SPEC.b, b_panel, column, k, CONFIG.block_n, CONFIG.block_k)
            total = add_product(total, x, w, SPEC.a, SPEC.b, CONFIG, PRECISION)
        columns = column + tl.arange(0, CONFIG.block_n)[None, :]
        mask = (rows < end) & in_bounds(SPEC.out, rows, columns)
        tl.store(out_ptr + offsets(SPEC.out, matrix, rows, columns), finished(total, CONFIG), mask=mask)


@triton.jit
def _load_before(
    x_ptr: tl.tensor, X: tl.constexpr, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor, end: tl.tensor
) -> tl.tensor:
    tile_ptr = x_ptr + offsets(X, panel_index(X, batch, 0), rows, columns)
    return tl.load(tile_ptr, mask=(columns < end) & in_bounds(X, rows, columns), other=0.0)


@triton.jit
def ragged_dot_dw_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    tables: tl.tuple,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    PRECISION: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Both operands come transposed, so a group is a range of their columns."""
    matrix, group, row, column = tile_of_sums(tl.program_id(0), tables, SPEC, CONFIG)
    rows = row + tl.arange(0, CONFIG.block_m)[:, None]
    columns = column + tl.arange(0, CONFIG.block_n)[:, None]
    total = new_accumulator(CONFIG, CONFIG.block_n)
    for term in range(SPEC.summed):
        batch = matrix * SPEC.summed + term
        begin, end = rows_of(tables, batch, group, SPEC.groups + 1, SPEC)
        for k in range(begin, end, CONFIG.block_k):
            depths = k + tl.arange(0, CONFIG.block_k)[None, :]
            x = _load_before(a_ptr, SPEC.a, batch, rows, depths, end)
            y = _load_before(b_ptr, SPEC.b, batch, columns, depths, end)
            total = add_product(total, x, y, SPEC.a, SPEC.b, CONFIG, PRECISION)
    store_tile(total, None, out_ptr, matrix * SPEC.groups + group, 0, row, column, SPEC.out, CONFIG)
