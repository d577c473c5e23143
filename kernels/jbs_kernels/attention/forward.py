"""The forward pass. A program holds `rows` queries, and keeps a running softmax over tiles of `columns` keys.

With few queries, `heads` query heads that share their keys fill the rows of one tile, and `splits` programs
share a line. Each of those writes its own output, to be weighted by its peak and total.
"""

import triton
import triton.language as tl

from jbs_kernels.access import poisoned
from jbs_kernels.attention.scores import dropped, per_head, scores_of
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import Place, gather_tokens, load_tokens, place_at, store_tokens
from jbs_kernels.attention.visibility import if_seen, visible
from jbs_kernels.attention.walk import own_line, walk
from jbs_kernels.softmax import LOG2_E


@triton.jit
def attention_kernel(
    given: tl.tuple,
    out_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    total_ptr: tl.tensor,
    CALL: tl.constexpr,
    OUT: tl.constexpr,
    NUMBERS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    inputs = Inputs(*given)
    line = own_line(inputs, CALL, TILES)
    place = place_at(line.number, line.start, line.start * 0, CALL, TILES)
    q = gather_tokens(inputs.q, CALL.q, place.numbers, place.rows)
    zeros = tl.zeros((TILES.rows,), tl.float32)
    blank = (tl.zeros((TILES.rows, OUT.padded), tl.float32), zeros - float("inf"), zeros)
    mixed, peak, total = walk(_step, blank, (q,), inputs, line, CALL, TILES, False)

    peak = peak[:, None]
    total = total[:, None]
    if CALL.plain:
        peak *= 1 / LOG2_E
    is_empty = total == 0.0
    gain = tl.full(total.shape, CALL.dropout_gain, tl.float32)
    if CALL.sinks is not None:
        sinks = tl.where(line.split == 0, per_head(inputs.sinks, CALL.sinks, place), float("-inf"))
        higher = tl.maximum(peak, sinks)
        shrink = tl.exp(peak - _finite(higher))
        gain *= shrink
        total = total * shrink + tl.exp(sinks - _finite(higher))
        peak = higher
    out = tl.where(is_empty, 0.0, mixed * (gain / total))
    if CALL.may_overflow:
        out = poisoned(out, inputs.overflow, line.number)

    numbers = line.split * NUMBERS + place.numbers
    store_tokens(out_ptr, OUT, numbers, place.rows, out)
    at = numbers.to(tl.int64) * OUT.length + place.rows
    tl.store(peak_ptr + at, peak, mask=place.rows < OUT.length)
    tl.store(total_ptr + at, total, mask=place.rows < OUT.length)


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak == float("-inf"), 0.0, peak)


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
    """In a plain call the peak is in base 2, so that a weight takes one multiply-add and one exponential."""
    mixed, peak, total = state
    k = load_tokens(inputs.k, CALL.k, place.number, place.left, place.columns.numel)
    scores = scores_of(tl.dot(held[0], k.T, input_precision=CALL.precision), inputs, place, CALL)
    if masked:
        scores = tl.where(visible(inputs, place, CALL), scores, float("-inf"))
    if CALL.plain:
        GAIN: tl.constexpr = CALL.fixed_scale * LOG2_E
        higher = tl.maximum(peak, tl.max(scores, 1) * GAIN)
        weights = tl.exp2(scores * GAIN - _finite(higher)[:, None])
        shrink = tl.exp2(peak - _finite(higher))
    else:
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2((scores - _finite(higher)[:, None]) * LOG2_E)
        shrink = tl.exp2((peak - _finite(higher)) * LOG2_E)
    total = total * shrink + tl.sum(weights, 1)
    v = load_tokens(inputs.v, CALL.v, place.number, place.left, place.columns.numel)
    if CAREFUL:
        v = if_seen(v, visible(inputs, place, CALL), 0)
    kept = dropped(weights, inputs, place, CALL).to(v.dtype)
    return tl.dot(kept, v, mixed * shrink[:, None], input_precision=CALL.precision), higher, total
