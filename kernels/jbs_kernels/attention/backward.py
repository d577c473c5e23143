"""FlashAttention's backward pass, as one kernel for dQ and one for dK and dV, with no atomics.

The two kernels mirror each other. A program keeps `block_m` tokens resident, either q and dout or k and v, and streams
tiles of `block_n` tokens of the other pair. The resident tokens are always the first axis of a tile of scores, so no
matmul needs that tile transposed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.attention.main_loop import TileRow, has_nan, main_loop, tile_row_of
from jbs_kernels.attention.mask import visible
from jbs_kernels.attention.scores import apply_dropout, read_arrays, scaled, score_function
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import (
    TileCoords,
    accumulate,
    dot_tokens,
    load_tokens,
    matrix_of,
    per_token,
    store_chunk,
    tile_coords,
    zero_chunks,
)
from jbs_kernels.common.access import nan_if_overflowed
from jbs_kernels.common.constants import LOG2_E


class Recomputed(NamedTuple):
    """What a backward step recomputes. The first three are `[block_m, block_n]`."""

    is_seen: tl.tensor  # False where the mask or a score of -inf hides the key
    weights: tl.tensor  # before dropout
    dscores: tl.tensor  # the gradient of the scores
    derivatives: tl.tuple  # those that the score function gives
    streamed: tl.tuple  # the step's tiles of (k, v), or of (q, dout) if kv_major


@triton.jit
def attention_dq_kernel(raw_inputs: tl.tuple, dq_ptr: tl.tensor, CALL: tl.constexpr, CONFIG: tl.constexpr) -> None:
    """Each program sums dQ for one tile of queries, over the keys that they see."""
    inputs = Inputs(*raw_inputs)
    backward_tile_row(tile_row_of(tl.program_id(0), inputs, CALL, CONFIG), inputs, (dq_ptr,), CALL, CONFIG, False)


@triton.jit
def attention_dkv_kernel(
    raw_inputs: tl.tuple,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Each program sums dK and dV for one tile of keys, over the queries and query heads that see them."""
    inputs = Inputs(*raw_inputs)
    backward_tile_row(
        tile_row_of(tl.program_id(0), inputs, CALL, CONFIG), inputs, (dk_ptr, dv_ptr), CALL, CONFIG, False
    )


@triton.jit
def backward_tile_row(
    tile_row: TileRow,
    inputs: Inputs,
    results: tl.tuple,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    """Computes one tile row into `results`, which points to (dq,) or (dk, dv). `SAFE` skips the fast loop."""
    resident = load_resident(
        inputs, tile_coords(tile_row.batch_head, tile_row.start, tile_row.start * 0, CALL, CONFIG), CALL
    )
    initial: tl.tuple = (zero_chunks(CONFIG.block_m, CALL.k),)
    if CALL.schedule.kv_major:
        initial = initial + (zero_chunks(CONFIG.block_m, CALL.v),)
    accs = main_loop(_step, initial, resident, inputs, tile_row, CALL, CONFIG, SAFE, SAFE)
    if CALL.needs_nan_retry and not SAFE:
        # Without dropout, NaN in `dv` is always in `dk` too.
        if has_nan(accs[0] + accs[1] if CALL.schedule.kv_major and CALL.dropout is not None else accs[0]):
            accs = main_loop(_step, initial, resident, inputs, tile_row, CALL, CONFIG, True, True)
    matrix = tile_row.split * CALL.schedule.matrices + tile_row.matrix
    tokens = tile_row.start + tl.arange(0, CONFIG.block_m)[:, None]
    for index in tl.static_range(len(accs)):
        for chunk in tl.static_range(len(accs[index])):
            gradient = scaled_gradient(accs[index][chunk], index, inputs, tile_row.matrix, CALL)
            store_chunk(results[index], CALL.results[index], chunk, matrix, tokens, gradient)


@triton.jit
def scaled_gradient(
    acc: tl.tensor, INDEX: tl.constexpr, inputs: Inputs, matrix: tl.tensor, CALL: tl.constexpr
) -> tl.tensor:
    """A chunk of result `INDEX` (0 for dq or dk, 1 for dv), times the constant factor that the steps left out."""
    values = acc * (CALL.dropout_scale if INDEX == 1 else CALL.gradient_scale)
    if CALL.may_overflow:
        values = nan_if_overflowed(values, inputs.overflow, matrix)
    return values


@triton.jit
def _load_queries(inputs: Inputs, coords: TileCoords, CALL: tl.constexpr) -> tl.tuple:
    """Loads (q, dout, lse, delta, residue) and, with `Call.folds_scale`, the lse in base 2 as a sixth item."""
    side: tl.tuple = (
        load_tokens(inputs.q, CALL.q, coords.batch_head, coords.q_start, coords.rows.numel),
        load_tokens(inputs.dout, CALL.dout, coords.batch_head, coords.q_start, coords.rows.numel),
    )
    for index in tl.static_range(len(CALL.statistics)):
        values_ptr = matrix_of(inputs.statistics[index], CALL.statistics[index], coords.batch_head, CALL.q.length)
        side = side + (per_token(values_ptr, CALL.q, coords.q_start + tl.arange(0, coords.rows.numel)),)
    return side


@triton.jit
def _load_keys(inputs: Inputs, coords: TileCoords, CALL: tl.constexpr) -> tl.tuple:
    k = load_tokens(inputs.k, CALL.k, coords.batch_head, coords.kv_start, coords.columns.numel)
    return k, load_tokens(inputs.v, CALL.v, coords.batch_head, coords.kv_start, coords.columns.numel)


@triton.jit
def load_resident(inputs: Inputs, coords: TileCoords, CALL: tl.constexpr) -> tl.tuple:
    """Loads what a program holds for a whole tile row: (k, v) if kv_major, and otherwise the queries' tuple."""
    if CALL.schedule.kv_major:
        side = _load_keys(inputs, coords, CALL)
    else:
        side = _load_queries(inputs, coords, CALL)
    return side


@triton.jit
def recomputed_weights(scores: tl.tensor, lse: tl.tensor, residue: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.fma(scores - lse, LOG2_E, residue * -LOG2_E))


@triton.jit
def recompute(
    resident: tl.tuple, inputs: Inputs, coords: TileCoords, masked: tl.tensor, CALL: tl.constexpr, SAFE: tl.constexpr
) -> Recomputed:
    """Loads a step's streamed tiles, and recomputes the weights and the gradient of the scores."""
    if CALL.schedule.kv_major:
        streamed = _load_queries(inputs, coords, CALL)
        queries = streamed
    else:
        streamed = _load_keys(inputs, coords, CALL)
        queries = resident
    KEY_AXIS: tl.constexpr = 0 if CALL.schedule.kv_major else 1
    IS_FAST: tl.constexpr = CALL.folds_scale and not SAFE
    k_or_q, v_or_dout = streamed[0], streamed[1]
    products = dot_tokens(resident[0], k_or_q, CALL)
    outputs = score_function(products, read_arrays(CALL.score, inputs.score, coords), coords, CALL)
    scores = outputs[0] if IS_FAST else scaled(outputs[0], CALL)
    if masked:
        scores = tl.where(visible(inputs, coords, CALL), scores, float("-inf"))
    # queries[2:] holds the lse, delta, the residue and the lse in base 2.
    if IS_FAST:
        weights = tl.exp2(scores * (CALL.scale * LOG2_E) - tl.expand_dims(queries[5], KEY_AXIS))
    else:
        weights = recomputed_weights(scores, tl.expand_dims(queries[2], KEY_AXIS), tl.expand_dims(queries[4], KEY_AXIS))
    dweights = apply_dropout(dot_tokens(resident[1], v_or_dout, CALL), inputs, coords, CALL)
    dscores = weights * (dweights * CALL.dropout_scale - tl.expand_dims(queries[3], KEY_AXIS))
    is_seen = scores != float("-inf")
    if SAFE:
        weights = tl.where(is_seen, weights, 0.0)
    return Recomputed(is_seen, weights, dscores, outputs[1:], (k_or_q, v_or_dout))


@triton.jit
def through_score_function(
    gradient: tl.tensor, derivatives: tl.tuple, is_seen: tl.tensor, GUARDS: tl.constexpr
) -> tl.tensor:
    """Turns the gradient of the scores into that of `q . k`, apart from `Call.gradient_scale`.

    `GUARDS` zeroes the hidden entries, whose derivative may be NaN.
    """
    if len(derivatives) > 0:
        gradient *= derivatives[0]
    if GUARDS:
        gradient = tl.where(is_seen, gradient, 0.0)
    return gradient


@triton.jit
def _step(
    accs: tl.tuple,
    resident: tl.tuple,
    inputs: Inputs,
    coords: TileCoords,
    masked: tl.tensor,
    CALL: tl.constexpr,
    SAFE: tl.constexpr,
) -> tl.tuple:
    """Adds one tile's contribution to `accs`, which is (dq,) or (dk, dv)."""
    # Queries that are broadcast over the batch have a different dout for each batch-head.
    if CALL.schedule.num_summed > 1 and not CALL.schedule.kv_major:
        resident = _load_queries(inputs, coords, CALL)
    tile = recompute(resident, inputs, coords, masked, CALL, SAFE)
    k_or_q, v_or_dout = tile.streamed
    gradient = through_score_function(tile.dscores, tile.derivatives, tile.is_seen, SAFE or CALL.guards_derivative)
    dv: tl.tuple = ()
    if CALL.schedule.kv_major:
        kept = apply_dropout(tile.weights, inputs, coords, CALL)
        dv = (accumulate(accs[1], kept, v_or_dout, tile.is_seen, CALL, SAFE),)
    return (accumulate(accs[0], gradient, k_or_q, tile.is_seen, CALL, SAFE),) + dv
