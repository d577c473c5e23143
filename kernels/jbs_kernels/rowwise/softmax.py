"""Online softmax along the rows of a block CSR matrix, and its gradient.

One program takes `block_m` rows of one block row, in chunks of `block_n` stored entries. The first `register_chunks`
chunks stay in registers, so a row that fits in them is read only once. The remaining chunks are read a second time once
the row's sum is known, by then from L2. The programs also share the work of zeroing the unused slots.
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
    """Computes `y = softmax(x)` over the stored entries of each row. A row with no visible entry gives zeros."""
    REGISTER_CHUNKS: tl.constexpr = CONFIG.register_chunks
    CHUNK_SLOTS: tl.constexpr = CONFIG.block_n // OUT.block_columns
    batch, row, begin, end = _prologue(csr, overflow_ptr, out_ptr, OUT, CONFIG)

    register_scores: tl.tuple = ()
    lane_max = tl.full((CONFIG.block_m, CONFIG.block_n), float("-inf"), tl.float32)
    for i in tl.static_range(REGISTER_CHUNKS):
        visible = _visible(csr, batch, row, begin + i * CHUNK_SLOTS, end, OUT, CONFIG, CAUSAL)
        register_scores = register_scores + (
            _load(x_ptr, X, batch, row, begin + i * CHUNK_SLOTS, visible, float("-inf"), CONFIG),
        )
        lane_max = tl.maximum(lane_max, register_scores[i])
    register_max = tl.max(lane_max, 1, keep_dims=True)
    weights: tl.tuple = ()
    lane_sums = tl.zeros((CONFIG.block_m, CONFIG.block_n), tl.float32)
    for i in tl.static_range(REGISTER_CHUNKS):
        weights = weights + (_shifted_exp(register_scores[i], register_max),)
        lane_sums += weights[i]

    # The rest of the row updates the maximum and the sum online.
    row_max = register_max
    row_sum = tl.sum(lane_sums, 1, keep_dims=True)
    for first_slot in range(begin + REGISTER_CHUNKS * CHUNK_SLOTS, end, CHUNK_SLOTS):
        visible = _visible(csr, batch, row, first_slot, end, OUT, CONFIG, CAUSAL)
        scores = _load(x_ptr, X, batch, row, first_slot, visible, float("-inf"), CONFIG)
        new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
        row_sum = row_sum * _shifted_exp(row_max, new_max) + tl.sum(_shifted_exp(scores, new_max), 1, keep_dims=True)
        row_max = new_max

    scale = 1.0 / tl.where(row_sum == 0.0, 1.0, row_sum)
    register_scale = _shifted_exp(register_max, row_max) * scale
    for i in tl.static_range(REGISTER_CHUNKS):
        visible = _visible(csr, batch, row, begin + i * CHUNK_SLOTS, end, OUT, CONFIG, CAUSAL)
        _store(
            weights[i] * register_scale,
            visible,
            overflow_ptr,
            out_ptr,
            batch,
            row,
            begin + i * CHUNK_SLOTS,
            OUT,
            CONFIG,
        )
    for first_slot in range(begin + REGISTER_CHUNKS * CHUNK_SLOTS, end, CHUNK_SLOTS):
        visible = _visible(csr, batch, row, first_slot, end, OUT, CONFIG, CAUSAL)
        scores = _load(x_ptr, X, batch, row, first_slot, visible, float("-inf"), CONFIG)
        _store(
            _shifted_exp(scores, row_max) * scale, visible, overflow_ptr, out_ptr, batch, row, first_slot, OUT, CONFIG
        )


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
    """Computes `y * (g - delta)`, where `delta` is the row sum of `y * g` and `g` is the cotangent of `y`."""
    REGISTER_CHUNKS: tl.constexpr = CONFIG.register_chunks
    CHUNK_SLOTS: tl.constexpr = CONFIG.block_n // OUT.block_columns
    batch, row, begin, end = _prologue(csr, overflow_ptr, out_ptr, OUT, CONFIG)

    register_pairs: tl.tuple = ()
    lane_sums = tl.zeros((CONFIG.block_m, CONFIG.block_n), tl.float32)
    for i in tl.static_range(REGISTER_CHUNKS):
        visible = _visible(csr, batch, row, begin + i * CHUNK_SLOTS, end, OUT, CONFIG, CAUSAL)
        y = _load(y_ptr, Y, batch, row, begin + i * CHUNK_SLOTS, visible, 0.0, CONFIG)
        g = _load(g_ptr, G, batch, row, begin + i * CHUNK_SLOTS, visible, 0.0, CONFIG)
        register_pairs = register_pairs + ((y, g),)
        lane_sums += y * g
    for first_slot in range(begin + REGISTER_CHUNKS * CHUNK_SLOTS, end, CHUNK_SLOTS):
        visible = _visible(csr, batch, row, first_slot, end, OUT, CONFIG, CAUSAL)
        y = _load(y_ptr, Y, batch, row, first_slot, visible, 0.0, CONFIG)
        lane_sums += y * _load(g_ptr, G, batch, row, first_slot, visible, 0.0, CONFIG)
    delta = tl.sum(lane_sums, 1, keep_dims=True)

    for i in tl.static_range(REGISTER_CHUNKS):
        visible = _visible(csr, batch, row, begin + i * CHUNK_SLOTS, end, OUT, CONFIG, CAUSAL)
        y, g = register_pairs[i]
        _store(y * (g - delta), visible, overflow_ptr, out_ptr, batch, row, begin + i * CHUNK_SLOTS, OUT, CONFIG)
    for first_slot in range(begin + REGISTER_CHUNKS * CHUNK_SLOTS, end, CHUNK_SLOTS):
        visible = _visible(csr, batch, row, first_slot, end, OUT, CONFIG, CAUSAL)
        y = _load(y_ptr, Y, batch, row, first_slot, visible, 0.0, CONFIG)
        g = _load(g_ptr, G, batch, row, first_slot, visible, 0.0, CONFIG)
        _store(y * (g - delta), visible, overflow_ptr, out_ptr, batch, row, first_slot, OUT, CONFIG)


@triton.jit
def _shifted_exp(scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Computes `exp(scores - row_max)`, and 0 where both are -inf."""
    return tl.exp2((scores - tl.where(row_max == float("-inf"), 0.0, row_max)) * LOG2_E)


@triton.jit
def _prologue(
    csr: tl.tuple, overflow_ptr: tl.tensor, out_ptr: tl.tensor, OUT: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Zeroes this program's share of the unused slots. Returns its batch index, first row and range of slots."""
    TILES_M: tl.constexpr = OUT.grid_rows * OUT.block_rows // CONFIG.block_m
    batch = tl.program_id(0) // TILES_M
    row = tl.program_id(0) % TILES_M * CONFIG.block_m
    begin, end = csr_row_range(csr, OUT, batch, row // OUT.block_rows)
    _, nnz = csr_row_range(csr, OUT, batch, OUT.grid_rows - 1)
    offs_m = row % OUT.block_rows + tl.arange(0, CONFIG.block_m)[:, None]
    offs_n = tl.arange(0, OUT.block_columns)[None, :]
    for slot in range(nnz + row // OUT.block_rows, OUT.capacity, OUT.grid_rows):
        zeros = nan_if_overflowed(tl.zeros((CONFIG.block_m, OUT.block_columns), tl.float32), overflow_ptr, batch)
        tl.store(out_ptr + offsets(OUT, panel_index(OUT, batch, slot), offs_m, offs_n), zeros)
    return batch, row, begin, end


@triton.jit
def _chunk_coords(X: tl.constexpr, row: tl.tensor, first_slot: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """For each entry of the chunk that starts at `first_slot`: its slot, and its row and column within the block."""
    lanes = tl.arange(0, CONFIG.block_n)[None, :]
    offs_m = row % X.block_rows + tl.arange(0, CONFIG.block_m)[:, None]
    return first_slot + lanes // X.block_columns, offs_m, lanes % X.block_columns


@triton.jit
def _visible(
    csr: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    first_slot: tl.tensor,
    end: tl.tensor,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Returns two masks for a chunk: the entries that may be accessed, and those that take part in the softmax.

    The first is constant within a block. Using it alone to mask loads and stores keeps them vectorised.
    """
    slots, _, offs_n = _chunk_coords(OUT, row, first_slot, CONFIG)
    columns = csr_column(csr, OUT, batch, tl.minimum(slots, OUT.capacity - 1)) * OUT.block_columns + offs_n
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
    first_slot: tl.tensor,
    visible: tl.tuple,
    OTHER: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Loads a `[block_m, block_n]` chunk in float32, with `OTHER` outside either mask of the pair `visible`."""
    slots, offs_m, offs_n = _chunk_coords(X, row, first_slot, CONFIG)
    chunk_ptr = source_ptr + offsets(X, panel_index(X, batch, slots), offs_m, offs_n)
    return tl.where(visible[1], tl.load(chunk_ptr, mask=visible[0], other=OTHER).to(tl.float32), OTHER)


@triton.jit
def _store(
    values: tl.tensor,
    visible: tl.tuple,
    overflow_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    first_slot: tl.tensor,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Stores a chunk where `visible[0]` holds, with zeros where `visible[1]` does not."""
    slots, offs_m, offs_n = _chunk_coords(OUT, row, first_slot, CONFIG)
    values = nan_if_overflowed(tl.where(visible[1], values, 0.0), overflow_ptr, batch)
    tl.store(out_ptr + offsets(OUT, panel_index(OUT, batch, slots), offs_m, offs_n), values, mask=visible[0])
