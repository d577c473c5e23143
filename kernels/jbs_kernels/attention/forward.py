"""The forward pass. A program holds `rows` queries, and keeps a running softmax over tiles of `columns` keys.

With few queries, `heads` query heads that share their keys fill the rows of one tile, and `splits` programs
share a line. Each of those writes its own output, to be weighted by its peak and total.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.main_loop import LARGE_SCORE, has_nan, line_of, main_loop
from jbs_kernels.attention.mask import isolated, visible
from jbs_kernels.attention.scores import dropped, per_head, scores_of
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import Place, gather_tokens, load_tokens, place_at, store_per_query, store_tokens
from jbs_kernels.common.access import nan_if_overflowed
from jbs_kernels.common.constants import LOG2_E
from jbs_kernels.common.tf32 import round_to_tf32


@triton.jit
def attention_kernel(
    given: tl.tuple,
    out_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    total_ptr: tl.tensor,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    attend_line(tl.program_id(0), Inputs(*given), (out_ptr, peak_ptr, total_ptr), CALL, CONFIG, False)


@triton.jit
def attend_line(
    program: tl.tensor,
    inputs: Inputs,
    results: tl.tuple,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    line = line_of(program, inputs, CALL, CONFIG)
    place = place_at(line.number, line.start, line.start * 0, CALL, CONFIG)
    q = gather_tokens(inputs.q, CALL.q, place.numbers, place.rows)
    zeros = tl.zeros((CONFIG.block_m,), tl.float32)
    blank = (tl.zeros((CONFIG.block_m, CALL.v.padded), tl.float32), zeros - float("inf"), zeros)
    state = main_loop(_step, blank, (q,), inputs, line, CALL, CONFIG, CAREFUL, CAREFUL)
    if CALL.plain and not CAREFUL:
        state = from_base_2(state)
    if CALL.guarded and not CAREFUL:
        if has_nan(tl.sum(state[0], 1) + state[2]):
            state = main_loop(_step, blank, (q,), inputs, line, CALL, CONFIG, True, True)
    out, peak, total = finish(state, inputs, place, line.split, CALL)
    numbers = line.split * CALL.numbers + place.numbers
    store_tokens(results[0], CALL.results[0], numbers, place.rows, out)
    store_per_query(results[1], numbers, place.rows, peak, CALL)
    store_per_query(results[2], numbers, place.rows, total, CALL)


@triton.jit
def from_base_2(state: tl.tuple) -> tl.tuple:
    """A plain call's sums, with the peak as a score. The total is NaN where that is too large to trust."""
    peak = state[1] * (1 / LOG2_E)
    return state[0], peak, tl.where(tl.abs(_finite(peak)) > LARGE_SCORE, float("nan"), state[2])


@triton.jit
def finish(state: tl.tuple, inputs: Inputs, place: Place, split: tl.tensor, CALL: tl.constexpr) -> tl.tuple:
    """The queries' outputs, peaks and totals, with the sinks."""
    mixed, peak, total = state[0], state[1][:, None], state[2][:, None]
    is_empty = total == 0.0
    gain = CALL.dropout_gain
    if CALL.sinks is not None:
        sinks = tl.where(split == 0, per_head(inputs.sinks, CALL.sinks, place), float("-inf"))
        higher = tl.maximum(peak, sinks)
        shrink = tl.exp(peak - _finite(higher))
        gain *= shrink
        total = total * shrink + tl.exp(sinks - _finite(higher))
        peak = higher
    out = tl.where(is_empty, 0.0, mixed * (gain / total))
    if CALL.may_overflow:
        out = nan_if_overflowed(out, inputs.overflow, place.number)
    return out, peak, total


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def weigh(scores: tl.tensor, peak: tl.tensor, total: tl.tensor, SCALE: tl.constexpr, SLACK: tl.constexpr) -> tl.tuple:
    """One step of the running softmax: a tile's weights, the factor for earlier sums, and the new peak and total.

    Unless `SCALE` is None, the scores still lack that factor. The peak is then in base 2, so that a weight takes one
    multiply-add and one exponential, and it stays put until a score passes it by more than `SLACK`.
    """
    if SCALE is not None:
        GAIN: tl.constexpr = SCALE * LOG2_E
        higher = tl.maximum(peak, tl.max(scores, 1) * GAIN)
        if SLACK > 0:
            higher = tl.where(higher > peak + SLACK, higher, peak)
        weights = tl.exp2(scores * GAIN - _finite(higher)[:, None])
        shrink = tl.exp2(peak - _finite(higher))
    else:
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2((scores - _finite(higher)[:, None]) * LOG2_E)
        shrink = tl.exp2((peak - _finite(higher)) * LOG2_E)
    return weights, shrink, higher, total * shrink + tl.sum(weights, 1)


@triton.jit
def _step(
    state: tl.tuple,
    held: tl.tuple,
    inputs: Inputs,
    place: Place,
    masked: tl.tensor,
    CALL: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    mixed, peak, total = state
    SCALE: tl.constexpr = CALL.fixed_scale if CALL.plain and not CAREFUL else None
    k = load_tokens(inputs.k, CALL.k, place.number, place.left, place.columns.numel)
    scores = tl.dot(held[0], k.T, input_precision=CALL.precision)
    if SCALE is None:
        scores = scores_of(scores, inputs, place, CALL)
    if masked:
        scores = tl.where(visible(inputs, place, CALL), scores, float("-inf"))
    weights, shrink, peak, total = weigh(scores, peak, total, SCALE, 0)
    v = load_tokens(inputs.v, CALL.v, place.number, place.left, place.columns.numel)
    kept = dropped(weights, inputs, place, CALL)
    if CAREFUL:
        kept, v = isolated(kept, v, visible(inputs, place, CALL))
    kept = round_to_tf32(kept, CALL.precision).to(v.dtype)
    return tl.dot(kept, v, mixed * shrink[:, None], input_precision=CALL.precision), peak, total
