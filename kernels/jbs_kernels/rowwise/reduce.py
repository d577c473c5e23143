"""Sums and maxima along the rows of a sparse matrix, which may be stored transposed.

One program takes `rows` rows of one block row, `columns` stored entries at a time, and keeps a running value in each
lane, so that lanes meet only once, at the end. Where rows are few, `splits` programs share each one's terms and
entries, and write float32 results of their own.
"""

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
    STRIPS: tl.constexpr = (X.rows + CONFIG.block_m - 1) // CONFIG.block_m
    BY_TERM: tl.constexpr = min(CONFIG.num_splits, SUMMED)
    NOTHING: tl.constexpr = float("-inf") if MAXIMUM else 0.0
    result = tl.program_id(0) // STRIPS
    matrix = result // CONFIG.num_splits
    split = result % CONFIG.num_splits
    row = tl.program_id(0) % STRIPS * CONFIG.block_m
    rows = row + tl.arange(0, CONFIG.block_m)[:, None]
    down = row % X.block_rows + tl.arange(0, CONFIG.block_m)[:, None]

    running = tl.full((CONFIG.block_m, CONFIG.block_n), NOTHING, tl.float32)
    for term in range(split % BY_TERM, SUMMED, BY_TERM):
        batch = matrix * SUMMED + term
        begin, end = csr_row_range(csr, X, batch, row // X.block_rows)
        steps = tl.cdiv(tl.minimum(end - begin, X.grid_columns) * X.block_columns, CONFIG.block_n)
        for step in range(split // BY_TERM, steps, CONFIG.num_splits // BY_TERM):
            lanes = step * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, :]
            places = begin + lanes // X.block_columns
            across = lanes % X.block_columns
            known = tl.minimum(places, X.capacity - 1)
            chunk_ptr = x_ptr + offsets(X, panel_index(X, batch, csr_slot(csr, X, batch, known)), down, across)
            chunk = tl.load(chunk_ptr, mask=places < end, other=NOTHING).to(tl.float32)
            if X.partial_columns:
                chunk = tl.where(
                    in_bounds(X, rows, csr_column(csr, X, batch, known) * X.block_columns + across), chunk, NOTHING
                )
            running = _higher(running, chunk) if MAXIMUM else running + chunk
    if MAXIMUM:
        values = tl.reduce(running, 1, _higher, keep_dims=True)
    else:
        values = tl.sum(running, 1, keep_dims=True)
    tl.store(
        out_ptr + result.to(tl.int64) * X.rows + rows,
        nan_if_overflowed(values, overflow_ptr, matrix),
        mask=rows < X.rows,
    )


@triton.jit
def _higher(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
