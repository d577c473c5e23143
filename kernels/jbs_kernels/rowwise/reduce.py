"""Row reduction (sum or maximum) of a block CSR matrix, which may be stored transposed."""

import triton
import triton.language as tl

from jbs_kernels.common.access import (
    csr_column,
    csr_row_range,
    csr_slot,
    in_bounds,
    nan_if_overflowed,
    offsets,
    panel_index,
)


@triton.jit
def row_reduce_kernel(
    x_ptr: tl.tensor,
    csr: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    SUMMED: tl.constexpr,
    MAXIMUM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Reduces each row over its stored entries, and over `SUMMED` consecutive batch indices.

    One program takes `block_m` rows of one block row, `block_n` stored entries at a time. It accumulates elementwise,
    so that it reduces across lanes only once, at the end.

    When there are few rows, `num_splits` programs share each one, as in split-K. They divide first the batch indices
    and then the steps along the row, and write partial results in float32 for the launcher to combine.
    """
    TILES_M: tl.constexpr = (X.rows + CONFIG.block_m - 1) // CONFIG.block_m
    BATCH_SPLITS: tl.constexpr = min(CONFIG.num_splits, SUMMED)
    IDENTITY: tl.constexpr = float("-inf") if MAXIMUM else 0.0
    partial_index = tl.program_id(0) // TILES_M
    matrix = partial_index // CONFIG.num_splits
    split = partial_index % CONFIG.num_splits
    row = tl.program_id(0) % TILES_M * CONFIG.block_m
    rows = row + tl.arange(0, CONFIG.block_m)[:, None]
    offs_m = row % X.block_rows + tl.arange(0, CONFIG.block_m)[:, None]

    acc = tl.full((CONFIG.block_m, CONFIG.block_n), IDENTITY, tl.float32)
    for summand in range(split % BATCH_SPLITS, SUMMED, BATCH_SPLITS):
        batch = matrix * SUMMED + summand
        begin, end = csr_row_range(csr, X, batch, row // X.block_rows)
        steps = tl.cdiv(tl.minimum(end - begin, X.grid_columns) * X.block_columns, CONFIG.block_n)
        for step in range(split // BATCH_SPLITS, steps, CONFIG.num_splits // BATCH_SPLITS):
            lanes = step * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, :]
            positions = begin + lanes // X.block_columns
            offs_n = lanes % X.block_columns
            clamped = tl.minimum(positions, X.capacity - 1)
            chunk_ptr = x_ptr + offsets(X, panel_index(X, batch, csr_slot(csr, X, batch, clamped)), offs_m, offs_n)
            chunk = tl.load(chunk_ptr, mask=positions < end, other=IDENTITY).to(tl.float32)
            if X.partial_columns:
                chunk = tl.where(
                    in_bounds(X, rows, csr_column(csr, X, batch, clamped) * X.block_columns + offs_n), chunk, IDENTITY
                )
            acc = _nan_maximum(acc, chunk) if MAXIMUM else acc + chunk
    if MAXIMUM:
        values = tl.reduce(acc, 1, _nan_maximum, keep_dims=True)
    else:
        values = tl.sum(acc, 1, keep_dims=True)
    tl.store(
        out_ptr + partial_index.to(tl.int64) * X.rows + rows,
        nan_if_overflowed(values, overflow_ptr, matrix),
        mask=rows < X.rows,
    )


@triton.jit
def _nan_maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A maximum that propagates NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
