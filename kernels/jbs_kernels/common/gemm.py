"""What the kernels for matrix products share.

Each computes `out[i, j] = sum(A[i, k] * B[j, k])`, so B comes transposed. Batch numbers count the
summed axes fastest: matrix `n` of the result is the sum over the `SUMMED` batch numbers from
`n * SUMMED` on. Every sum is made in float32, in a fixed order and without atomics.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import in_bounds, nan_if_overflowed, offsets
from jbs_kernels.common.tf32 import round_to_tf32


@triton.jit
def new_accumulator(CONFIG: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """An empty sum for a tile. With `swap` it is held transposed until it is `finished`."""
    if CONFIG.swap_ab:
        total = tl.zeros((COLUMNS, CONFIG.block_m), tl.float32)
    else:
        total = tl.zeros((CONFIG.block_m, COLUMNS), tl.float32)
    return total


@triton.jit
def add_product(
    total: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    CONFIG: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Adds the product of a tile of A and one of B. What TMA has loaded is rounded already."""
    if not A.tma:
        x = round_to_tf32(x, PRECISION)
    if not B.tma:
        y = round_to_tf32(y, PRECISION)
    if CONFIG.swap_ab:
        total = tl.dot(y, x.T, total, input_precision=PRECISION)
    else:
        total = tl.dot(x, y.T, total, input_precision=PRECISION)
    return total


@triton.jit
def finished(total: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.swap_ab:
        total = total.T
    return total


@triton.jit
def store_tile(
    total: tl.tensor,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    matrix: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    rows = row + tl.arange(0, CONFIG.block_m)[:, None]
    columns = column + tl.arange(0, CONFIG.block_n)[None, :]
    mask = in_bounds(OUT, rows, columns)
    if OUT.sparse:
        tile_ptr = out_ptr + offsets(
            OUT, matrix * OUT.capacity + slot, rows % OUT.block_rows, columns % OUT.block_columns
        )
        tl.store(tile_ptr, nan_if_overflowed(tl.where(mask, finished(total, CONFIG), 0.0), overflow_ptr, matrix))
    else:
        tile_ptr = out_ptr + offsets(OUT, matrix, rows, columns)
        tl.store(tile_ptr, nan_if_overflowed(finished(total, CONFIG), overflow_ptr, matrix), mask=mask)


@triton.jit
def swizzled_tile(program: tl.tensor, OUT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """A program's matrix, row of tiles and first column in a dense result.

    Programs that run together cover `band` columns of tiles, whose part of B then stays in L2. The tiles
    of a program's repeats, or of a cluster, count as one.
    """
    WIDTH: tl.constexpr = CONFIG.block_n * CONFIG.tiles_per_program * CONFIG.num_ctas
    DOWN: tl.constexpr = (OUT.rows + CONFIG.block_m - 1) // CONFIG.block_m
    ACROSS: tl.constexpr = (OUT.columns + WIDTH - 1) // WIDTH
    tile = program % (DOWN * ACROSS)
    band_start = tile // (DOWN * CONFIG.swizzle) * CONFIG.swizzle
    band_width = tl.minimum(ACROSS - band_start, CONFIG.swizzle)
    tile -= band_start * DOWN
    return program // (DOWN * ACROSS), tile // band_width, (band_start + tile % band_width) * WIDTH
