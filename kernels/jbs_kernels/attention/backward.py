"""The gradients of the queries, and of the keys and values. Each is summed by one program, with no atomics.

The two kernels mirror each other. A program holds `rows` tokens of its own side, queries with their
cotangents or keys with their values, and meets tiles of `columns` tokens of the other side. Its own side
always runs down the tile, so no product needs a transposed tile of scores.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.attention.main_loop import has_nan, line_of, main_loop
from jbs_kernels.attention.mask import isolated, visible
from jbs_kernels.attention.scores import cap_ratio, dropped, scores_of, setting, tanh
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import Place, load_tokens, matrix_of, per_token, place_at, store_tokens
from jbs_kernels.common.access import nan_if_overflowed
from jbs_kernels.common.constants import LOG2_E
from jbs_kernels.common.tf32 import round_to_tf32


class Recomputed(NamedTuple):
    products: tl.tensor
    weights: tl.tensor  # before dropout
    to_scores: tl.tensor  # the gradient of the scores
    other: tl.tuple  # the other side's two tiles of tokens


@triton.jit
def attention_dq_kernel(given: tl.tuple, dq_ptr: tl.tensor, CALL: tl.constexpr, CONFIG: tl.constexpr) -> None:
    sum_line(tl.program_id(0), Inputs(*given), (dq_ptr,), CALL, CONFIG, False)


@triton.jit
def attention_dkv_kernel(
    given: tl.tuple,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    sum_line(tl.program_id(0), Inputs(*given), (dk_ptr, dv_ptr), CALL, CONFIG, False)


@triton.jit
def sum_line(
    program: tl.tensor,
    inputs: Inputs,
    results: tl.tuple,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Writes one line of the queries' gradient, or of the keys' and the values'."""
    line = line_of(program, inputs, CALL, CONFIG)
    held = own_side(inputs, place_at(line.number, line.start, line.start * 0, CALL, CONFIG), CALL)
    blank: tl.tuple = (tl.zeros((CONFIG.block_m, CALL.k.padded), tl.float32),)
    if CALL.schedule.flipped:
        blank = blank + (tl.zeros((CONFIG.block_m, CALL.v.padded), tl.float32),)
    sums = main_loop(_step, blank, held, inputs, line, CALL, CONFIG, CAREFUL, CAREFUL)
    if CALL.guarded and not CAREFUL:
        probe = tl.sum(sums[0], 1)
        if CALL.schedule.flipped and CALL.seeds is not None:  # Without dropout, NaN in `dv` is always in `dk` too.
            probe += tl.sum(sums[1], 1)
        if has_nan(probe):
            sums = main_loop(_step, blank, held, inputs, line, CALL, CONFIG, True, True)
    matrix = line.split * CALL.schedule.matrices + line.matrix
    tokens = line.start + tl.arange(0, CONFIG.block_m)[:, None]
    for index in tl.static_range(len(sums)):
        store_tokens(
            results[index], CALL.results[index], matrix, tokens, scaled(sums, index, inputs, line.matrix, CALL)
        )


@triton.jit
def scaled(sums: tl.tuple, INDEX: tl.constexpr, inputs: Inputs, matrix: tl.tensor, CALL: tl.constexpr) -> tl.tensor:
    """One of a line's sums, times the constant that its steps left out."""
    values = sums[INDEX] * (CALL.dropout_gain if INDEX == 1 else CALL.fixed_scale if CALL.plain else 1.0)
    if CALL.may_overflow:
        values = nan_if_overflowed(values, inputs.overflow, matrix)
    return values


@triton.jit
def _queries(inputs: Inputs, place: Place, CALL: tl.constexpr) -> tl.tuple:
    """The queries, their cotangents, and then their statistics."""
    side: tl.tuple = (
        load_tokens(inputs.q, CALL.q, place.number, place.top, place.rows.numel),
        load_tokens(inputs.g, CALL.g, place.number, place.top, place.rows.numel),
    )
    for index in tl.static_range(len(CALL.statistics)):
        values_ptr = matrix_of(inputs.statistics[index], CALL.statistics[index], place.number, CALL.q.length)
        side = side + (per_token(values_ptr, CALL.q, place.top + tl.arange(0, place.rows.numel)),)
    return side


@triton.jit
def _keys(inputs: Inputs, place: Place, CALL: tl.constexpr) -> tl.tuple:
    k = load_tokens(inputs.k, CALL.k, place.number, place.left, place.columns.numel)
    return k, load_tokens(inputs.v, CALL.v, place.number, place.left, place.columns.numel)


@triton.jit
def own_side(inputs: Inputs, place: Place, CALL: tl.constexpr) -> tl.tuple:
    if CALL.schedule.flipped:
        side = _keys(inputs, place, CALL)
    else:
        side = _queries(inputs, place, CALL)
    return side


@triton.jit
def recompute(
    own: tl.tuple, inputs: Inputs, place: Place, masked: tl.tensor, CALL: tl.constexpr, CAREFUL: tl.constexpr
) -> Recomputed:
    if CALL.schedule.flipped:
        other = _queries(inputs, place, CALL)
        queries = other
    else:
        other = _keys(inputs, place, CALL)
        queries = own
    ACROSS: tl.constexpr = 0 if CALL.schedule.flipped else 1
    IS_FAST: tl.constexpr = CALL.plain and not CAREFUL
    first, second = other[0], other[1]
    products = tl.dot(own[0], first.T, input_precision=CALL.precision)
    scores = products if IS_FAST else scores_of(products, inputs, place, CALL)
    if masked:
        scores = tl.where(visible(inputs, place, CALL), scores, float("-inf"))
    if IS_FAST:
        weights = tl.exp2(scores * (CALL.fixed_scale * LOG2_E) - tl.expand_dims(queries[5], ACROSS))
    else:
        weights = tl.exp2((scores - tl.expand_dims(queries[2], ACROSS) - tl.expand_dims(queries[4], ACROSS)) * LOG2_E)
    to_weights = dropped(tl.dot(own[1], second.T, input_precision=CALL.precision), inputs, place, CALL)
    to_scores = weights * (to_weights * CALL.dropout_gain - tl.expand_dims(queries[3], ACROSS))
    if CAREFUL:
        seen = visible(inputs, place, CALL)
        products = tl.where(seen, products, 0.0)
        weights = tl.where(seen, weights, 0.0)
        to_scores = tl.where(seen, to_scores, 0.0)
    return Recomputed(products, weights, to_scores, (first, second))


@triton.jit
def through_cap(tile: Recomputed, inputs: Inputs, place: Place, CALL: tl.constexpr) -> tl.tensor:
    """The gradient of the scaled products."""
    gradient = tile.to_scores
    if CALL.capped:
        squashed = tanh(cap_ratio(tile.products, inputs, place, CALL))
        gradient *= 1.0 - squashed * squashed
    return gradient


@triton.jit
def _step(
    sums: tl.tuple,
    held: tl.tuple,
    inputs: Inputs,
    place: Place,
    masked: tl.tensor,
    CALL: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    if CALL.schedule.members > 1 and not CALL.schedule.flipped:  # Shared queries have a cotangent for each member.
        held = _queries(inputs, place, CALL)
    tile = recompute(held, inputs, place, masked, CALL, CAREFUL)
    first, second = tile.other
    gradient = through_cap(tile, inputs, place, CALL)
    if not CALL.plain:
        gradient *= setting(inputs.scale, CALL.scale, CALL.fixed_scale, place)
    to_values: tl.tuple = ()
    if CALL.schedule.flipped:
        to_values = (_added(sums[1], dropped(tile.weights, inputs, place, CALL), second, inputs, place, CALL, CAREFUL),)
    return (_added(sums[0], gradient, first, inputs, place, CALL, CAREFUL),) + to_values


@triton.jit
def _added(
    total: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    inputs: Inputs,
    place: Place,
    CALL: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tensor:
    if CAREFUL:
        weights, tokens = isolated(weights, tokens, visible(inputs, place, CALL))
    return tl.dot(
        round_to_tf32(weights, CALL.precision).to(tokens.dtype), tokens, total, input_precision=CALL.precision
    )
