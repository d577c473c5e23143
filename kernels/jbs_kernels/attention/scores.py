"""From a tile of products to a tile of scores, and dropout. A feature that is off compiles to nothing."""

import triton
import triton.language as tl

from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import Place, matrix_of, per_token
from jbs_kernels.common.access import find_slot, in_bounds, offsets, panel_index
from jbs_kernels.common.constants import LOG2_E
from jbs_kernels.common.random_bits import murmur_mix


@triton.jit
def per_head(values_ptr: tl.tensor, MAP: tl.constexpr, place: Place) -> tl.tensor:
    return tl.load(matrix_of(values_ptr, MAP, place.numbers, 1))


@triton.jit
def setting(values_ptr: tl.tensor, MAP: tl.constexpr, FIXED: tl.constexpr, place: Place) -> tl.tensor:
    """The scale or the soft cap, which is either an array or a constant."""
    if MAP is None:
        value = tl.full((), FIXED, tl.float32)
    else:
        value = per_head(values_ptr, MAP, place)
    return value


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where the quotient would cancel, it is a series."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 16, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def cap_ratio(products: tl.tensor, inputs: Inputs, place: Place, CALL: tl.constexpr) -> tl.tensor:
    """What the soft cap takes the tanh of."""
    scale = setting(inputs.scale, CALL.scale, CALL.fixed_scale, place)
    return products * (scale / setting(inputs.softcap, CALL.softcap, CALL.fixed_softcap, place))


@triton.jit
def scores_of(products: tl.tensor, inputs: Inputs, place: Place, CALL: tl.constexpr) -> tl.tensor:
    """The scores, before masking.

    The multiply-add is explicit, so that every kernel rounds a score alike. The compiler would join a bare product
    with the subtraction of the peak in some of them, and for a large score that changes the weight.
    """
    if CALL.capped:
        unscaled = tanh(cap_ratio(products, inputs, place, CALL))
        factor = setting(inputs.softcap, CALL.softcap, CALL.fixed_softcap, place)
    else:
        unscaled, factor = products, setting(inputs.scale, CALL.scale, CALL.fixed_scale, place)
    added = tl.zeros((1, 1), tl.float32)
    if CALL.bias is not None:
        added = _bias(inputs, place, CALL.bias)
    if CALL.slopes is not None:
        added -= per_head(inputs.slopes, CALL.slopes, place) * separation(inputs, place, CALL)
    for index in tl.static_range(len(CALL.distances)):
        columns, is_valid = logit_columns(inputs.distances[index], place, CALL.distances[index], CALL)
        logits_ptr = inputs.logits + offsets(
            CALL.logits, panel_index(CALL.logits, place.numbers, 0), place.rows, columns
        )
        added += tl.load(logits_ptr, mask=is_valid, other=0.0)
    return tl.fma(unscaled, factor, added)


@triton.jit
def _bias(inputs: Inputs, place: Place, BIAS: tl.constexpr) -> tl.tensor:
    rows, columns = place.rows, place.columns
    if BIAS.sparse:
        slot = find_slot(inputs.bias_lines, BIAS, place.number, place.top, place.left)
        exists = in_bounds(BIAS, rows, columns) & (slot >= 0)
        rows -= place.top // BIAS.block_rows * BIAS.block_rows
        columns -= place.left // BIAS.block_columns * BIAS.block_columns
    else:
        slot = 0
        if BIAS.rows == 1:
            rows = tl.zeros((1, 1), tl.int32)
        if BIAS.columns == 1:
            columns = tl.zeros((1, 1), tl.int32)
        exists = in_bounds(BIAS, rows, columns)
    bias_ptr = inputs.bias + offsets(BIAS, panel_index(BIAS, place.numbers, slot), rows, columns)
    return tl.load(bias_ptr, mask=exists, other=0.0).to(tl.float32)


@triton.jit
def separation(inputs: Inputs, place: Place, CALL: tl.constexpr) -> tl.tensor:
    """`|i - j|`. Two float vectors are subtracted, since converting each entry is slow, and kept small to be exact."""
    rows = place.rows - place.left
    if CALL.offset is not None:
        rows += per_head(inputs.offset, CALL.offset, place)
    return tl.abs(rows.to(tl.float32) - (place.columns - place.left).to(tl.float32))


@triton.jit
def logit_columns(sides: tl.tuple, place: Place, DISTANCES: tl.constexpr, CALL: tl.constexpr) -> tl.tuple:
    """The column of the logits that one relative embedding adds to each score, and whether it does."""
    rows_ptr = matrix_of(sides[0], DISTANCES.rows, place.number, 2 * CALL.q.length)
    columns_ptr = matrix_of(sides[1], DISTANCES.columns, place.number, 2 * CALL.k.length)
    own, other = per_token(rows_ptr, CALL.q, place.rows), per_token(columns_ptr, CALL.k, place.columns)
    has_wrapped = (own - other > 0) != (own > other)
    distance = tl.where(has_wrapped, tl.where(own > other, DISTANCES.high, DISTANCES.low), own - other)
    column = tl.minimum(tl.maximum(distance, DISTANCES.low), DISTANCES.high) + (DISTANCES.first - DISTANCES.low)
    is_valid = per_token(rows_ptr + CALL.q.length, CALL.q, place.rows) != 0
    return column, is_valid & (per_token(columns_ptr + CALL.k.length, CALL.k, place.columns) != 0)


@triton.jit
def dropped(values: tl.tensor, inputs: Inputs, place: Place, CALL: tl.constexpr) -> tl.tensor:
    """Zeros at the weights that dropout drops. The bits depend on the position alone, not on the tiles."""
    if CALL.seeds is not None:
        seeds_ptr = matrix_of(inputs.seeds, CALL.seeds, place.numbers, 2)
        row_bits = murmur_mix(tl.load(seeds_ptr) ^ place.rows.to(tl.uint32))
        column_bits = murmur_mix(tl.load(seeds_ptr + 1) ^ place.columns.to(tl.uint32))
        is_kept = murmur_mix(row_bits + column_bits) >= tl.full((), CALL.dropout_threshold, tl.uint32)
        values = tl.where(is_kept, values, 0.0)
    return values
