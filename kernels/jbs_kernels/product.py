"""What the kernels for matrix products share.

Each computes `out[i, j] = sum(A[i, k] * B[j, k])`, so B comes transposed. Batch numbers count the
summed axes fastest: matrix `n` of the result is the sum over the `SUMMED` batch numbers from
`n * SUMMED` on. Every sum is made in float32, in a fixed order and without atomics.
"""

import triton
import triton.language as tl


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
    total: tl.tensor, x: tl.tensor, y: tl.tensor, TILES: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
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
