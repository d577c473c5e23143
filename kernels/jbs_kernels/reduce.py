"""Sums and maxima along the rows of a sparse matrix, which may be stored transposed.

One program takes `rows` rows of one block row, `columns` stored entries at a time, and keeps a running value in each
lane, so that lanes meet only once, at the end. Where rows are few, `splits` programs share each one's terms and
entries, and write float32 results of their own.
"""

import triton
import triton.language as tl

from jbs_kernels.access import inside, line_column, line_range, line_slot, offsets, panel_index, poisoned


@triton.jit
def reduce_kernel(
    x_ptr: tl.tensor,
    lines: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    SUMMED: tl.constexpr,
    MAXIMUM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = (X.rows + TILES.rows - 1) // TILES.rows
    BY_TERM: tl.constexpr = min(TILES.splits, SUMMED)
    NOTHING: tl.constexpr = float("-inf") if MAXIMUM else 0.0
    result = tl.program_id(0) // STRIPS
    matrix = result // TILES.splits
    split = result % TILES.splits
    row = tl.program_id(0) % STRIPS * TILES.rows
    rows = row + tl.arange(0, TILES.rows)[:, None]
    down = row % X.block_rows + tl.arange(0, TILES.rows)[:, None]

    running = tl.full((TILES.rows, TILES.columns), NOTHING, tl.float32)
    for term in range(split % BY_TERM, SUMMED, BY_TERM):
        batch = matrix * SUMMED + term
        begin, end = line_range(lines, X, batch, row // X.block_rows)
        steps = tl.cdiv(tl.minimum(end - begin, X.grid_columns) * X.block_columns, TILES.columns)
        for step in range(split // BY_TERM, steps, TILES.splits // BY_TERM):
            lanes = step * TILES.columns + tl.arange(0, TILES.columns)[None, :]
            places = begin + lanes // X.block_columns
            across = lanes % X.block_columns
            known = tl.minimum(places, X.capacity - 1)
            chunk_ptr = x_ptr + offsets(X, panel_index(X, batch, line_slot(lines, X, batch, known)), down, across)
            chunk = tl.load(chunk_ptr, mask=places < end, other=NOTHING).to(tl.float32)
            if X.ragged_columns:
                chunk = tl.where(
                    inside(X, rows, line_column(lines, X, batch, known) * X.block_columns + across), chunk, NOTHING
                )
            running = _higher(running, chunk) if MAXIMUM else running + chunk
    if MAXIMUM:
        values = tl.reduce(running, 1, _higher, keep_dims=True)
    else:
        values = tl.sum(running, 1, keep_dims=True)
    tl.store(out_ptr + result.to(tl.int64) * X.rows + rows, poisoned(values, overflow_ptr, matrix), mask=rows < X.rows)


@triton.jit
def _higher(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
