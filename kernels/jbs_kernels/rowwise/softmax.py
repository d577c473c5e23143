"""Softmax along the rows of a sparse matrix, and its gradient.

One program takes `rows` rows of one block row, in chunks of `columns` stored entries. The first
`depth` chunks stay in registers, so a row that fits is read once. The rest is read again after the
row's sum is known, by then from L2. The programs also share out the unused slots, to clear them.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import csr_column, csr_row_range, in_bounds, nan_if_overflowed, offsets, panel_index
from jbs_kernels.common.constants import LOG2_E


@triton.jit
def softmax_kernel(
    x_ptr: tl.tensor,
    csr: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    HELD: tl.constexpr = CONFIG.register_chunks
    CHUNK: tl.constexpr = CONFIG.block_n // OUT.block_columns
    batch, row, begin, end = _start(csr, overflow_ptr, out_ptr, OUT, CONFIG)

    held: tl.tuple = ()
    highest = tl.full((CONFIG.block_m, CONFIG.block_n), float("-inf"), tl.float32)
    for part in tl.static_range(HELD):
        visible = _visible(csr, batch, row, begin + part * CHUNK, end, OUT, CONFIG, CAUSAL)
        held = held + (_load(x_ptr, X, batch, row, begin + part * CHUNK, visible, float("-inf"), CONFIG),)
        highest = tl.maximum(highest, held[part])
    held_peak = tl.max(highest, 1, keep_dims=True)
    weights: tl.tuple = ()
    sums = tl.zeros((CONFIG.block_m, CONFIG.block_n), tl.float32)
    for part in tl.static_range(HELD):
        weights = weights + (_weights(held[part], held_peak),)
        sums += weights[part]

    peak = held_peak
    total = tl.sum(sums, 1, keep_dims=True)
    for place in range(begin + HELD * CHUNK, end, CHUNK):
        visible = _visible(csr, batch, row, place, end, OUT, CONFIG, CAUSAL)
        scores = _load(x_ptr, X, batch, row, place, visible, float("-inf"), CONFIG)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        total = total * _weights(peak, higher) + tl.sum(_weights(scores, higher), 1, keep_dims=True)
        peak = higher

    scale = 1.0 / tl.where(total == 0.0, 1.0, total)
    held_scale = _weights(held_peak, peak) * scale
    for part in tl.static_range(HELD):
        visible = _visible(csr, batch, row, begin + part * CHUNK, end, OUT, CONFIG, CAUSAL)
        _store(
            weights[part] * held_scale, visible, overflow_ptr, out_ptr, batch, row, begin + part * CHUNK, OUT, CONFIG
        )
    for place in range(begin + HELD * CHUNK, end, CHUNK):
        visible = _visible(csr, batch, row, place, end, OUT, CONFIG, CAUSAL)
        scores = _load(x_ptr, X, batch, row, place, visible, float("-inf"), CONFIG)
        _store(_weights(scores, peak) * scale, visible, overflow_ptr, out_ptr, batch, row, place, OUT, CONFIG)


@triton.jit
def softmax_gradient_kernel(
    y_ptr: tl.tensor,
    g_ptr: tl.tensor,
    csr: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    Y: tl.constexpr,
    G: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """`y * (g - sum(y * g))`."""
    HELD: tl.constexpr = CONFIG.register_chunks
    CHUNK: tl.constexpr = CONFIG.block_n // OUT.block_columns
    batch, row, begin, end = _start(csr, overflow_ptr, out_ptr, OUT, CONFIG)

    held: tl.tuple = ()
    sums = tl.zeros((CONFIG.block_m, CONFIG.block_n), tl.float32)
    for part in tl.static_range(HELD):
        visible = _visible(csr, batch, row, begin + part * CHUNK, end, OUT, CONFIG, CAUSAL)
        y = _load(y_ptr, Y, batch, row, begin + part * CHUNK, visible, 0.0, CONFIG)
        g = _load(g_ptr, G, batch, row, begin + part * CHUNK, visible, 0.0, CONFIG)
        held = held + ((y, g),)
        sums += y * g
    for place in range(begin + HELD * CHUNK, end, CHUNK):
        visible = _visible(csr, batch, row, place, end, OUT, CONFIG, CAUSAL)
        y = _load(y_ptr, Y, batch, row, place, visible, 0.0, CONFIG)
        sums += y * _load(g_ptr, G, batch, row, place, visible, 0.0, CONFIG)
    mean = tl.sum(sums, 1, keep_dims=True)

    for part in tl.static_range(HELD):
        visible = _visible(csr, batch, row, begin + part * CHUNK, end, OUT, CONFIG, CAUSAL)
        y, g = held[part]
        _store(y * (g - mean), visible, overflow_ptr, out_ptr, batch, row, begin + part * CHUNK, OUT, CONFIG)
    for place in range(begin + HELD * CHUNK, end, CHUNK):
        visible = _visible(csr, batch, row, place, end, OUT, CONFIG, CAUSAL)
        y = _load(y_ptr, Y, batch, row, place, visible, 0.0, CONFIG)
        g = _load(g_ptr, G, batch, row, place, visible, 0.0, CONFIG)
        _store(y * (g - mean), visible, overflow_ptr, out_ptr, batch, row, place, OUT, CONFIG)


@triton.jit
def _weights(scores: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """`exp(scores - peak)`, and 0 where both are -inf."""
    return tl.exp2((scores - tl.where(peak == float("-inf"), 0.0, peak)) * LOG2_E)


@triton.jit
def _start(
    csr: tl.tuple, overflow_ptr: tl.tensor, out_ptr: tl.tensor, OUT: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Clears this program's share of the unused slots. Returns its matrix, first row and range of slots."""
    STRIPS: tl.constexpr = OUT.grid_rows * OUT.block_rows // CONFIG.block_m
    batch = tl.program_id(0) // STRIPS
    row = tl.program_id(0) % STRIPS * CONFIG.block_m
    begin, end = csr_row_range(csr, OUT, batch, row // OUT.block_rows)
    _, used = csr_row_range(csr, OUT, batch, OUT.grid_rows - 1)
    down = row % OUT.block_rows + tl.arange(0, CONFIG.block_m)[:, None]
    across = tl.arange(0, OUT.block_columns)[None, :]
    for slot in range(used + row // OUT.block_rows, OUT.capacity, OUT.grid_rows):
        blank = nan_if_overflowed(tl.zeros((CONFIG.block_m, OUT.block_columns), tl.float32), overflow_ptr, batch)
        tl.store(out_ptr + offsets(OUT, panel_index(OUT, batch, slot), down, across), blank)
    return batch, row, begin, end


@triton.jit
def _chunk(X: tl.constexpr, row: tl.tensor, place: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The slot of each entry of a chunk, and its row and column within the block."""
    lanes = tl.arange(0, CONFIG.block_n)[None, :]
    down = row % X.block_rows + tl.arange(0, CONFIG.block_m)[:, None]
    return place + lanes // X.block_columns, down, lanes % X.block_columns


@triton.jit
def _visible(
    csr: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    place: tl.tensor,
    end: tl.tensor,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Which entries of a chunk may be read, and which of them take part. The first keeps loads wide."""
    slots, _, across = _chunk(OUT, row, place, CONFIG)
    columns = csr_column(csr, OUT, batch, tl.minimum(slots, OUT.capacity - 1)) * OUT.block_columns + across
    rows = row + tl.arange(0, CONFIG.block_m)[:, None]
    takes_part = in_bounds(OUT, rows, columns)
    if CAUSAL:
        takes_part &= columns <= rows
    return slots < end, takes_part


@triton.jit
def _load(
    source_ptr: tl.tensor,
    X: tl.constexpr,
    batch: tl.tensor,
    row: tl.tensor,
    place: tl.tensor,
    visible: tl.tuple,
    OTHER: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    slots, down, across = _chunk(X, row, place, CONFIG)
    chunk_ptr = source_ptr + offsets(X, panel_index(X, batch, slots), down, across)
    return tl.where(visible[1], tl.load(chunk_ptr, mask=visible[0], other=OTHER).to(tl.float32), OTHER)


@triton.jit
def _store(
    values: tl.tensor,
    visible: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    place: tl.tensor,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    slots, down, across = _chunk(OUT, row, place, CONFIG)
    values = nan_if_overflowed(tl.where(visible[1], values, 0.0), overflow_ptr, batch)
    tl.store(out_ptr + offsets(OUT, panel_index(OUT, batch, slots), down, across), values, mask=visible[0])
