"""FlashAttention's forward pass: an online softmax for `block_m` queries, over tiles of `block_n` keys.

The loop's state is `(acc, row_max, row_sum)`, where `acc` has the chunks of `block_m` tokens of the output.

With few queries, as in decoding, `pack_gqa` query heads that share their keys fill the rows of one tile, and
`num_splits` programs share a tile row (split-KV). Each split writes its own output, and the caller combines them using
their `row_max` and `row_sum`.
"""

import triton
import triton.language as tl

from jbs_kernels.attention import float8, work_items
from jbs_kernels.attention.main_loop import LARGE_SCORE, TileRow, has_nan, main_loop, tile_row_of
from jbs_kernels.attention.mask import visible
from jbs_kernels.attention.paged_kv import load_cached, rows_of_keys
from jbs_kernels.attention.scores import apply_dropout, read_arrays, scaled, score_function, zero_if_empty
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import (
    TileCoords,
    accumulate,
    chunk_dims,
    dot_tokens,
    gather_tokens,
    matrix_of,
    store_chunk,
    store_per_query,
    tile_coords,
    zero_chunks,
)
from jbs_kernels.common.access import nan_if_overflowed
from jbs_kernels.common.constants import LOG2_E


@triton.jit
def attention_kernel(
    raw_inputs: tl.tuple,
    out_ptr: tl.tensor,
    row_max_ptr: tl.tensor,
    row_sum_ptr: tl.tensor,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each program computes the output, `row_max` and `row_sum` of one tile row, or of one split of it."""
    inputs = Inputs(*raw_inputs)
    tile_row = tile_row_of(tl.program_id(0), inputs, CALL, CONFIG)
    forward_tile_row(tile_row, inputs, (out_ptr, row_max_ptr, row_sum_ptr), CALL, CONFIG, False)


@triton.jit
def forward_tile_row(
    tile_row: TileRow,
    inputs: Inputs,
    results: tl.tuple,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    """Computes one tile row. `SAFE` skips the fast loop.

    `results` points to (out, row_max, row_sum) or, for a paged cache, to (out, lse, partial results).
    """
    item = work_items.work_item(inputs, tile_row.start, CALL)
    tile = tile_coords(tile_row.batch_head, tile_row.start, tile_row.start * 0, CALL, CONFIG)
    coords = work_items.in_sequence(tile, item, CALL)
    q = gather_tokens(inputs.q, CALL.q, coords.batch_heads, coords.rows)
    if CALL.paging is not None and CALL.paging.float8 is not None and tl.bfloat16 == q[0].dtype:
        resident = (item,) + float8.as_float16(q)
    else:
        resident = item, q
    zeros = tl.zeros((CONFIG.block_m,), tl.float32)
    initial = (zero_chunks(CONFIG.block_m, CALL.v), zeros - float("inf"), zeros)
    state = main_loop(_step, initial, resident, inputs, tile_row, CALL, CONFIG, SAFE, SAFE)
    if CALL.folds_scale and not SAFE:
        state = from_base_2(state)
    if CALL.needs_nan_retry and not SAFE:
        if has_nan(state[0] + (state[2][:, None],)):
            state = main_loop(_step, initial, resident, inputs, tile_row, CALL, CONFIG, True, True)
    if CALL.paging is None:
        _store_split(state, inputs, coords, tile_row.split, results, CALL)
    else:
        _store_item(state, inputs, tile, item, results, CALL)


@triton.jit
def _store_split(
    state: tl.tuple, inputs: Inputs, coords: TileCoords, split: tl.tensor, results: tl.tuple, CALL: tl.constexpr
) -> None:
    batch_heads = split * CALL.num_batch_heads + coords.batch_heads
    for chunk in tl.static_range(len(state[0])):
        out, row_max, row_sum = finalize_softmax((state[0][chunk],) + state[1:], inputs, coords, split, (), CALL)
        store_chunk(results[0], CALL.results[0], chunk, batch_heads, coords.rows, out)
    store_per_query(results[1], batch_heads, coords.rows, row_max, CALL)
    store_per_query(results[2], batch_heads, coords.rows, row_sum, CALL)


@triton.jit
def _store_item(
    state: tl.tuple, inputs: Inputs, tile: TileCoords, item: work_items.WorkItem, results: tl.tuple, CALL: tl.constexpr
) -> None:
    coords = work_items.in_sequence(tile, item, CALL)
    acc = float8.interleaved(state[0]) if CALL.v.in_pairs else state[0]
    for chunk in tl.static_range(len(acc)):
        out, row_max, row_sum = finalize_softmax((acc[chunk],) + state[1:], inputs, coords, 0, item, CALL)
        if work_items.is_split(item, CALL):
            work_items.store_partial(results[2], tile, chunk_dims(CALL.v, chunk), item, out, CALL)
        else:
            store_chunk(results[0], CALL.results[0], chunk, coords.batch_heads, coords.rows, out)
    work_items.store_statistics(results, tile, item, row_max, row_sum, CALL)


@triton.jit
def from_base_2(state: tl.tuple) -> tl.tuple:
    """Converts `row_max` from base 2 back to a score. Where it is too large to trust, `row_sum` becomes NaN."""
    row_max = state[1] * (1 / LOG2_E)
    return state[0], row_max, tl.where(tl.abs(zero_if_empty(row_max)) > LARGE_SCORE, float("nan"), state[2])


@triton.jit
def finalize_softmax(
    state: tl.tuple, inputs: Inputs, coords: TileCoords, split: tl.tensor, item: tl.tuple, CALL: tl.constexpr
) -> tl.tuple:
    """The epilogue: adds the sinks to the denominator and normalises one chunk. Returns (out, row_max, row_sum).

    Only the first split counts the sinks, and a work item knows its own. A query that saw no key gives 0, and
    one of a bad sequence gives NaN.
    """
    acc, row_max, row_sum = state[0], state[1][:, None], state[2][:, None]
    is_empty = row_sum == 0.0
    out_scale, if_empty = CALL.dropout_scale, 0.0
    if CALL.paging is not None:
        split, if_empty = item.split, tl.where(item.is_bad != 0, float("nan"), 0.0)
        out_scale = work_items.value_scale(inputs, coords, CALL) + if_empty
    if CALL.sinks is not None:
        sinks = tl.where(split == 0, tl.load(matrix_of(inputs.sinks, CALL.sinks, coords.batch_heads, 1)), float("-inf"))
        new_max = tl.maximum(row_max, sinks)
        rescale = tl.exp(row_max - zero_if_empty(new_max))
        out_scale *= rescale
        row_sum = row_sum * rescale + tl.exp(sinks - zero_if_empty(new_max))
        row_max = new_max
    out = tl.where(is_empty, if_empty, acc * (out_scale / row_sum))
    if CALL.may_overflow:
        out = nan_if_overflowed(out, inputs.overflow, coords.batch_head)
    return out, row_max, row_sum


@triton.jit
def raise_max(tile_max: tl.tensor, row_max: tl.tensor, CALL: tl.constexpr, FOLDS: tl.constexpr) -> tl.tuple:
    """The online softmax's update. Returns the new `row_max`, and the factor for `acc` and `row_sum`.

    With `FOLDS`, the scores have not been scaled yet. `row_max` is then kept in base 2, so that a weight takes one
    multiply-add and one exp2.
    """
    if FOLDS:
        if CALL.score is not None:  # A function may hide keys behind a huge negative score, which must not overflow.
            tile_max = tl.where(
                tile_max == float("-inf"), tile_max, tl.maximum(tile_max, -2 * LARGE_SCORE / CALL.scale)
            )
        new_max = tl.maximum(row_max, tile_max * (CALL.scale * LOG2_E))
        rescale = tl.exp2(row_max - zero_if_empty(new_max))
    else:
        new_max = tl.maximum(row_max, tile_max)
        rescale = tl.exp2((row_max - zero_if_empty(new_max)) * LOG2_E)
    return new_max, rescale


@triton.jit
def weights_below(row_max: tl.tensor, scores: tl.tensor, CALL: tl.constexpr, FOLDS: tl.constexpr) -> tl.tensor:
    """A tile's weights, relative to the `row_max` that `raise_max` gave."""
    base = zero_if_empty(row_max)[:, None]
    return tl.exp2(scores * (CALL.scale * LOG2_E) - base if FOLDS else (scores - base) * LOG2_E)


@triton.jit
def update_softmax(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, CALL: tl.constexpr, FOLDS: tl.constexpr
) -> tl.tuple:
    """Takes in a tile of masked scores. Returns (weights, the factor for `acc`, row_max, row_sum)."""
    row_max, rescale = raise_max(tl.max(scores, 1), row_max, CALL, FOLDS)
    weights = weights_below(row_max, scores, CALL, FOLDS)
    return weights, rescale, row_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def _step(
    state: tl.tuple,
    resident: tl.tuple,
    inputs: Inputs,
    coords: TileCoords,
    masked: tl.tensor,
    CALL: tl.constexpr,
    SAFE: tl.constexpr,
) -> tl.tuple:
    """Adds one tile of keys and values to the state.

    `resident` is the work item, the queries, and any factor that `float8.as_float16` took out of them.
    """
    acc, row_max, row_sum = state
    FOLDS: tl.constexpr = CALL.folds_scale and not SAFE
    item, q = resident[:2]
    coords = work_items.in_sequence(coords, item, CALL)
    rows = rows_of_keys(inputs, item, coords, CALL)
    k = load_cached(inputs.k, CALL.k, rows, coords, q[0].dtype, CALL)
    products = dot_tokens(q, k, CALL) * resident[2] if len(resident) > 2 else dot_tokens(q, k, CALL)
    scores = score_function(products, read_arrays(CALL.score, inputs.score, coords), coords, CALL)[0]
    if not FOLDS:
        scores = scaled(scores, CALL)
    if masked:
        scores = tl.where(visible(inputs, coords, CALL), scores, float("-inf"))
    weights, rescale, row_max, row_sum = update_softmax(scores, row_max, row_sum, CALL, FOLDS)
    v = k[: len(acc)] if CALL.shares_latent else load_cached(inputs.v, CALL.v, rows, coords, q[0].dtype, CALL)
    kept = apply_dropout(weights, inputs, coords, CALL)
    acc = [chunk * rescale[:, None] for chunk in acc]
    return accumulate(acc, kept, v, scores != float("-inf"), CALL, SAFE), row_max, row_sum
