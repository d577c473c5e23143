"""The building blocks of the portable GEMM kernels: accumulator, MMA step, epilogue and L2 swizzle.

All GEMM kernels, Hopper's included, follow the same conventions. They compute `out[i, j] = sum(A[i, k] * B[j, k])`, so
B is given as `[N, K]`. They can also reduce over batch axes, and those axes vary fastest in the batch index: matrix `n`
of the result is the sum over the `SUMMED` batch indices that start at `n * SUMMED`. They accumulate in float32, in a
fixed order and without atomics.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import in_bounds, nan_if_overflowed, offsets
from jbs_kernels.common.tf32 import round_to_tf32


@triton.jit
def new_accumulator(CONFIG: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Zeros for a `[block_m, COLUMNS]` tile. With `swap_ab` the accumulator is transposed until `undo_swap_ab`."""
    if CONFIG.swap_ab:
        acc = tl.zeros((COLUMNS, CONFIG.block_m), tl.float32)
    else:
        acc = tl.zeros((CONFIG.block_m, COLUMNS), tl.float32)
    return acc


@triton.jit
def mma(
    acc: tl.tensor,
    a_tile: tl.tensor,
    b_tile: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    CONFIG: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Adds `a_tile @ b_tile.T` to `acc`. A tile that TMA has loaded needs no rounding to TF32, as TMA has done it."""
    if not A.tma:
        a_tile = round_to_tf32(a_tile, PRECISION)
    if not B.tma:
        b_tile = round_to_tf32(b_tile, PRECISION)
    if CONFIG.swap_ab:
        acc = tl.dot(b_tile, a_tile.T, acc, input_precision=PRECISION)
    else:
        acc = tl.dot(a_tile, b_tile.T, acc, input_precision=PRECISION)
    return acc


@triton.jit
def undo_swap_ab(acc: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The accumulator with M as its first axis, whether or not `swap_ab` is set."""
    if CONFIG.swap_ab:
        acc = acc.T
    return acc


@triton.jit
def store_tile(
    acc: tl.tensor,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    matrix: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """The epilogue: stores the `[block_m, block_n]` tile that starts at `(row, column)` of a matrix of the result.

    In a sparse result the tile goes to the block in `slot`, and the padding beyond the matrix's edges is set to zero.
    """
    rows = row + tl.arange(0, CONFIG.block_m)[:, None]
    columns = column + tl.arange(0, CONFIG.block_n)[None, :]
    mask = in_bounds(OUT, rows, columns)
    if OUT.sparse:
        tile_ptr = out_ptr + offsets(
            OUT, matrix * OUT.capacity + slot, rows % OUT.block_rows, columns % OUT.block_columns
        )
        tl.store(tile_ptr, nan_if_overflowed(tl.where(mask, undo_swap_ab(acc, CONFIG), 0.0), overflow_ptr, matrix))
    else:
        tile_ptr = out_ptr + offsets(OUT, matrix, rows, columns)
        tl.store(tile_ptr, nan_if_overflowed(undo_swap_ab(acc, CONFIG), overflow_ptr, matrix), mask=mask)


@triton.jit
def swizzled_tile(program: tl.tensor, OUT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """The L2 swizzle for a dense result: maps a program to its matrix, its tile row and its first column.

    Programs that run at the same time cover a group of `CONFIG.swizzle` tile columns, so that their part of B stays in
    L2. The adjacent tiles that one program or one cluster computes count as a single wide tile.
    """
    WIDTH: tl.constexpr = CONFIG.cluster_n * CONFIG.tiles_per_program
    TILES_M: tl.constexpr = (OUT.rows + CONFIG.cluster_m - 1) // CONFIG.cluster_m
    TILES_N: tl.constexpr = (OUT.columns + WIDTH - 1) // WIDTH
    tile = program % (TILES_M * TILES_N)
    group_start = tile // (TILES_M * CONFIG.swizzle) * CONFIG.swizzle
    group_width = tl.minimum(TILES_N - group_start, CONFIG.swizzle)
    tile -= group_start * TILES_M
    return program // (TILES_M * TILES_N), tile // group_width, (group_start + tile % group_width) * WIDTH
