"""Grouped GEMM, in which each group of rows has a weight matrix of its own, and the gradient of those weights.

Each program computes one tile. A group's first tile starts at the group's first row, so no tile spans two groups. The
number of tiles is then known only on the device, so the grid is sized for the most that there can be. `metadata[0]`
holds the group bounds, which never decrease and never exceed the number of rows. If `SPEC.gathers`, `metadata[2]` holds
the row of A that each grouped row stands for. `jbs_kernels.common.gemm` states the conventions of all GEMM kernels.
"""

import triton
import triton.language as tl

from jbs_kernels.common import epilogue
from jbs_kernels.common.access import in_bounds, indices_of, load_tile, offsets, panel_index
from jbs_kernels.common.epilogue import EpilogueInputs
from jbs_kernels.common.gemm import mma, new_accumulator, swizzled_tile, undo_swap_ab


@triton.jit
def group_bounds(
    metadata: tl.tuple, batch: tl.tensor, group: tl.tensor, LENGTH: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """The rows at which a group begins and ends. Each matrix has `LENGTH` bounds."""
    bounds_ptr = indices_of(metadata[0], SPEC.a, batch, LENGTH) + group
    return tl.load(bounds_ptr), tl.load(bounds_ptr + 1)


@triton.jit
def source_rows(
    metadata: tl.tuple, batch: tl.tensor, rows: tl.tensor, LENGTH: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The gather prologue: the rows of A that some of the `LENGTH` grouped rows stand for."""
    if SPEC.gathers:
        rows = tl.load(indices_of(metadata[2], SPEC.a, batch, LENGTH) + rows)
    return rows


@triton.jit
def product_tile(program: tl.tensor, metadata: tl.tuple, SPEC: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Maps a program to its matrix, group, first row, first column and the group's end, which is 0 if it has no tile.

    The rows before the first group count as group -1, and those after the last as one more. `metadata[1]` holds the
    number of tile rows before each group, and is binary-searched for the program's group. Within a group, an L2 swizzle
    makes programs that run at the same time cover `CONFIG.swizzle` tile rows, so that each tile of the weights is
    reused while it is in L2.
    """
    WIDTH: tl.constexpr = CONFIG.cluster_n // SPEC.sides
    TILES_N: tl.constexpr = (SPEC.out.columns + WIDTH - 1) // WIDTH
    STEPS: tl.constexpr = SPEC.search_steps
    matrix, tile = program // (SPEC.max_tiles_m * TILES_N), program % (SPEC.max_tiles_m * TILES_N)
    first_tiles_ptr = indices_of(metadata[1], SPEC.a, matrix, SPEC.groups + 3)
    tile_m, bound = tile // TILES_N, tile * 0
    for step in tl.static_range(STEPS):
        candidate = tl.minimum(bound + (1 << (STEPS - 1 - step)), SPEC.groups + 1)
        bound = tl.where(tl.load(first_tiles_ptr + candidate) <= tile_m, candidate, bound)
    first_tile, end_tile = tl.load(first_tiles_ptr + bound), tl.load(first_tiles_ptr + bound + 1)
    begin, end = group_bounds(metadata, matrix, bound, SPEC.groups + 3, SPEC)
    tile = tl.where(tile_m < end_tile, tile - first_tile * TILES_N, 0)
    swizzle_start = tile // (CONFIG.swizzle * TILES_N) * CONFIG.swizzle
    swizzle_height = tl.maximum(tl.minimum(end_tile - first_tile - swizzle_start, CONFIG.swizzle), 1)
    tile -= swizzle_start * TILES_N
    row = begin + (swizzle_start + tile % swizzle_height) * CONFIG.cluster_m
    return matrix, bound - 1, row, tile // swizzle_height * WIDTH, tl.where(tile_m < end_tile, end, 0)


@triton.jit
def product_steps(matrix: tl.tensor, group: tl.tensor, SPEC: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """The steps along K at which a tile of the product begins and ends. Rows in no group take none."""
    STEPS: tl.constexpr = (SPEC.a.columns + CONFIG.block_k - 1) // CONFIG.block_k
    split = matrix % SPEC.splits
    first = split * STEPS // SPEC.splits
    return first, tl.where((group >= 0) & (group < SPEC.groups), (split + 1) * STEPS // SPEC.splits, first)


@triton.jit
def dw_tile(program: tl.tensor, metadata: tl.tuple, SPEC: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Maps a program of the weight gradient to its matrix, group, first row and first column.

    `metadata[1]` lists each matrix's groups from the largest to the smallest, so that the longest tiles start first.
    """
    sorted_index, tile_m, column = swizzled_tile(program, SPEC.out, CONFIG)
    return sorted_index // SPEC.groups, tl.load(metadata[1] + sorted_index), tile_m * CONFIG.cluster_m, column


@triton.jit
def adds_nothing(metadata: tl.tuple, inputs: EpilogueInputs, SPEC: tl.constexpr) -> tl.tensor:
    """Whether a weight gradient with no rows is to be added to a result, which then has no batch."""
    result = False
    if len(inputs.adds) > 0:
        result = epilogue.adds_to_result(inputs) & (tl.load(metadata[0]) == tl.load(metadata[0] + SPEC.groups))
    return result


@triton.jit
def _store(
    out_ptr: tl.tensor,
    values: tl.tensor,
    inputs: EpilogueInputs,
    place: tl.tuple,
    mask: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Stores a tile at a `place` of (matrix, rows, columns), or adds it to what is there."""
    tile_ptr, mask = out_ptr + offsets(SPEC.out, *place), mask & in_bounds(SPEC.out, place[1], place[2])
    if len(inputs.adds) > 0:
        values += tl.load(tile_ptr, mask=mask & epilogue.adds_to_result(inputs), other=0.0)
    tl.store(tile_ptr, values, mask=mask)


@triton.jit
def ragged_dot_kernel(
    a_ptrs: tl.tuple,
    b_sources: tl.tuple,
    metadata: tl.tuple,
    raw_inputs: tl.tuple,
    outs: tl.tuple,
    SPEC: tl.constexpr,
    PRECISION: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes one tile of a group's rows times its weights. Without an epilogue, rows in no group get zeros.

    One A is multiplied by each of `SPEC.sides` matrices B, or else each A by its own B and the products are summed.
    `outs` is one pointer or, if `SPEC.in_place`, a tuple of pointers for the epilogue's tiles and one for reductions.
    """
    WIDTH: tl.constexpr = CONFIG.block_n // SPEC.sides
    inputs, results = EpilogueInputs(*raw_inputs), outs if SPEC.in_place else ((outs,), ())
    matrix, group, row, column, end = product_tile(tl.program_id(0), metadata, SPEC, CONFIG)
    if row < end:
        rows, ks = row + tl.arange(0, CONFIG.block_m), tl.arange(0, CONFIG.block_k)[None, :]
        a_rows = source_rows(metadata, matrix, tl.minimum(rows, end - 1), SPEC.out.rows, SPEC)[:, None]
        a_offsets = offsets(SPEC.a, panel_index(SPEC.a, matrix, 0), a_rows, ks)
        b_panel = panel_index(SPEC.b, matrix, 0) * SPEC.groups + group
        columns, base = column + tl.arange(0, WIDTH)[None, :], matrix * SPEC.out.rows
        # The sums start from the biases. Added later, they would give the epilogue their layout, which reduces badly.
        zeros = [tl.zeros((CONFIG.block_m, WIDTH), tl.float32) for _ in b_sources[len(a_ptrs) - 1 :]]
        accs = [undo_swap_ab(x, CONFIG) for x in epilogue.add_biases(zeros, inputs, matrix, group, columns, SPEC)]
        first_step, end_step = product_steps(matrix, group, SPEC, CONFIG)
        for term in tl.static_range(len(a_ptrs)):
            for step in range(first_step, end_step):
                k = step * CONFIG.block_k
                a_tile = tl.load(a_ptrs[term] + a_offsets + k, mask=in_bounds(SPEC.a, a_rows, k + ks), other=0.0)
                sums: tl.tuple = ()
                for side in tl.static_range(len(accs)):
                    b_tile = load_tile(b_sources[term + side], SPEC.b, b_panel, column, k, WIDTH, CONFIG.block_k)
                    sums = sums + (mma(accs[side], a_tile, b_tile, SPEC.a, SPEC.b, CONFIG, PRECISION),)
                accs = sums

        row_values = epilogue.load_row_values(inputs, base + rows, base + end)
        tiles, reductions = epilogue.apply([undo_swap_ab(x, CONFIG) for x in accs], columns, row_values, SPEC)
        epilogue.store_reductions(results[1], reductions, rows, end, column, WIDTH, SPEC)
        for index in tl.static_range(len(tiles)):
            _store(results[0][index], tiles[index], inputs, (matrix, rows[:, None], columns), rows[:, None] < end, SPEC)


@triton.jit
def _load_where(
    x_ptr: tl.tensor, X: tl.constexpr, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """Loads a tile, with zeros in the columns for which `exists` is false."""
    tile_ptr = x_ptr + offsets(X, panel_index(X, batch, 0), rows, columns)
    return tl.load(tile_ptr, mask=exists & in_bounds(X, rows, columns), other=0.0)


@triton.jit
def ragged_dot_dw_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    metadata: tl.tuple,
    raw_inputs: tl.tuple,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    PRECISION: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes one `[block_m, block_n]` tile of a group's weight gradient, `x.T @ y` over the group's rows.

    A is `x.T` and B is `y.T`, so a group is a range of their columns, which is the K axis of this GEMM.
    """
    matrix, group, row, column = dw_tile(tl.program_id(0), metadata, SPEC, CONFIG)
    rows, columns = row + tl.arange(0, CONFIG.block_m)[:, None], column + tl.arange(0, CONFIG.block_n)
    acc = new_accumulator(CONFIG, CONFIG.block_n)
    for batch_offset in range(SPEC.summed):
        batch = matrix * SPEC.summed + batch_offset
        begin, end = group_bounds(metadata, batch, group, SPEC.groups + 1, SPEC)
        for k in range(begin, end, CONFIG.block_k):
            ks = k + tl.arange(0, CONFIG.block_k)[None, :]
            a_ks = source_rows(metadata, batch, tl.minimum(ks, end - 1), SPEC.b.columns, SPEC) if SPEC.gathers else ks
            a_tile = _load_where(a_ptr, SPEC.a, batch, rows, a_ks, ks < end)
            b_tile = _load_where(b_ptr, SPEC.b, batch, columns[:, None], ks, ks < end)
            acc = mma(acc, a_tile, b_tile, SPEC.a, SPEC.b, CONFIG, PRECISION)
    place = matrix * SPEC.groups + group, rows, columns[None, :]
    inputs = EpilogueInputs(*raw_inputs)
    if not adds_nothing(metadata, inputs, SPEC):
        _store(out_ptr, undo_swap_ab(acc, CONFIG), inputs, place, rows == rows, SPEC)
