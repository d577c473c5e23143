"""Small kernels that turn float32 partial results into attention's output or dQ."""

import triton
import triton.language as tl

from jbs_kernels.attention.backward import scaled_gradient
from jbs_kernels.attention.main_loop import has_nan, tile_row_of
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import store_chunk


@triton.jit
def attention_merge_kernel(
    outs_ptr: tl.tensor,
    row_maxes_ptr: tl.tensor,
    row_sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    X: tl.constexpr,
    ROWS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Merges the splits of split-KV.

    `X` describes the output, which has `ROWS` rows of one head each. A program takes `block_m` of them, and `block_n`
    splits at a time.
    """
    rows = tl.program_id(0).to(tl.int64) * CONFIG.block_m + tl.arange(0, CONFIG.block_m)
    statistics = (rows // (X.length * X.heads) * X.heads + rows % X.heads) * X.length + rows // X.heads % X.length
    partials = outs_ptr, row_maxes_ptr, row_sums_ptr
    counts = tl.where(rows < ROWS, CONFIG.num_splits, 0)
    out, row_max, row_sum = merge_splits(partials, rows, statistics, counts, ROWS, CONFIG.num_splits, X, CONFIG)
    dims = tl.arange(0, out.shape[1])[None, :]
    exists = (rows < ROWS)[:, None] & (dims < X.head_dim)
    tl.store(out_ptr + rows[:, None] * X.head_dim + dims, out.to(out_ptr.dtype.element_ty), exists)
    tl.store(row_max_ptr + statistics, row_max, rows < ROWS)
    tl.store(row_sum_ptr + statistics, row_sum, rows < ROWS)


@triton.jit
def merge_splits(
    partials: tl.tuple,
    rows: tl.tensor,
    statistics: tl.tensor,
    counts: tl.tensor,
    STRIDE: tl.constexpr,
    most: tl.tensor,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Weights each split with its share of the softmax. `partials` points to (out, row_max, row_sum), as returned.

    The first split's outputs are at `rows`, and the rest of it is at `statistics`. Each next one is `STRIDE` rows on.
    `counts` has each row's number of splits, which is at most `most`.
    """
    dims = tl.arange(0, triton.next_power_of_2(X.head_dim))
    acc = tl.zeros((CONFIG.block_m, dims.numel), tl.float32)
    row_sum = tl.zeros((CONFIG.block_m,), tl.float32)
    row_max = row_sum - float("inf")
    for first in range(0, most, CONFIG.block_n):
        splits = first + tl.arange(0, CONFIG.block_n).to(tl.int64)[:, None]
        exists = splits < counts[None, :]
        offsets = (splits * STRIDE + rows[None, :])[:, :, None] * X.head_dim + dims[None, None, :]
        outs = tl.load(partials[0] + offsets, exists[:, :, None] & (dims < X.head_dim)[None, None, :], 0.0)
        maxes = tl.load(partials[1] + splits * STRIDE + statistics[None, :], exists, float("-inf"))
        sums = tl.load(partials[2] + splits * STRIDE + statistics[None, :], exists, 0.0)
        new_max = tl.maximum(row_max, tl.max(maxes, 0))
        base = tl.where(new_max == float("-inf"), 0.0, new_max)
        weights, rescale = sums * tl.exp(maxes - base[None, :]), tl.exp(row_max - base)
        acc = acc * rescale[:, None] + tl.sum(outs * weights[:, :, None], 0)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 0)
    return acc / tl.where(row_sum == 0.0, 1.0, row_sum)[:, None], row_max, row_sum


@triton.jit
def attention_round_dq_kernel(
    raw_inputs: tl.tuple,
    sums_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    CALL: tl.constexpr,
    COLUMNS: tl.constexpr,
    FIRST_TURN: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Scales and rounds a tile row of the fused backward kernel's dQ, and flags it for `nan_retry` if it has NaN.

    A tile of sums has `COLUMNS` columns. That kernel's counters start at `FIRST_TURN`, and are 0 where it wrote none.
    """
    inputs, index = Inputs(*raw_inputs), tl.num_programs(0) - 1 - tl.program_id(0)  # The last heads are still in L2.
    tile_row = tile_row_of(index, inputs, CALL, CONFIG)
    tile = tile_row.matrix.to(tl.int64) * CALL.schedule.tile_rows + tile_row.index
    # The tile is in `wgmma.register_order`, whose axes alternate between columns and rows.
    WIDTH: tl.constexpr = CALL.q.padded_dim
    offsets = tl.arange(0, 64 * WIDTH)
    sums = tl.load(sums_ptr + tile * (64 * COLUMNS) + offsets, offsets < CALL.q.head_dim * 64, 0.0)
    sums = tl.where(tl.load(turns_ptr + FIRST_TURN + tile) != 0, sums, 0.0)
    sums = sums.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, WIDTH)
    tokens = tile_row.start + tl.arange(0, 64)[:, None]
    gradient = scaled_gradient(sums, 0, inputs, tile_row.matrix, CALL)
    store_chunk(dq_ptr, CALL.results[0], 0, tile_row.matrix, tokens, gradient)
    if has_nan((sums,)):
        tl.store(counters_ptr + 1, 1)
        tl.store(counters_ptr + 2 + index, 1)
