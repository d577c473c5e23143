"""What the kernels for matrix products share.

Each computes `out[i, j] = sum(A[i, k] * B[j, k])`, so B comes transposed. Batch numbers count the
summed axes fastest: matrix `n` of the result is the sum over the `SUMMED` batch numbers from
`n * SUMMED` on. Every sum is made in float32, in a fixed order and without atomics.
"""

import triton
import triton.language as tl

from jbs_kernels.access import inside, offsets, poisoned
from jbs_kernels.tf32 import rounded

# The blocks of two lines are matched this many at a time, one for each bit of an integer.
WINDOW = tl.constexpr(64)


@triton.jit
def zeros(TILES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """An empty sum for a tile. With `swap` it is held transposed until it is `finished`."""
    if TILES.swap:
        total = tl.zeros((COLUMNS, TILES.rows), tl.float32)
    else:
        total = tl.zeros((TILES.rows, COLUMNS), tl.float32)
    return total


@triton.jit
def add_product(
    total: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    TILES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Adds the product of a tile of A and one of B. What TMA has loaded is rounded already."""
    if not A.tma:
        x = rounded(x, PRECISION)
    if not B.tma:
        y = rounded(y, PRECISION)
    if TILES.swap:
        total = tl.dot(y, x.T, total, input_precision=PRECISION)
    else:
        total = tl.dot(x, y.T, total, input_precision=PRECISION)
    return total


@triton.jit
def finished(total: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    if TILES.swap:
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
    TILES: tl.constexpr,
) -> None:
    rows = row + tl.arange(0, TILES.rows)[:, None]
    columns = column + tl.arange(0, TILES.columns)[None, :]
    mask = inside(OUT, rows, columns)
    if OUT.sparse:
        tile_ptr = out_ptr + offsets(
            OUT, matrix * OUT.capacity + slot, rows % OUT.block_rows, columns % OUT.block_columns
        )
        tl.store(tile_ptr, poisoned(tl.where(mask, finished(total, TILES), 0.0), overflow_ptr, matrix))
    else:
        tile_ptr = out_ptr + offsets(OUT, matrix, rows, columns)
        tl.store(tile_ptr, poisoned(finished(total, TILES), overflow_ptr, matrix), mask=mask)


@triton.jit
def lowest_bit(bits: tl.tensor) -> tl.tensor:
    """The position of the lowest set bit, or 0 if there is none: the exponent of that bit as a float."""
    exponent = (bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
    return tl.maximum(exponent - 127, 0)
