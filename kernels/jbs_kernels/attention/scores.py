"""Score modifiers (scale, soft cap, bias, ALiBi, relative scores) and dropout, for one tile.

A feature that is off compiles to nothing.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import TileCoords, matrix_of, per_token
from jbs_kernels.common.access import find_slot, in_bounds, offsets, panel_index
from jbs_kernels.common.constants import LOG2_E
from jbs_kernels.common.random_bits import murmur_mix


@triton.jit
def per_head(values_ptr: tl.tensor, MAP: tl.constexpr, coords: TileCoords) -> tl.tensor:
    return tl.load(matrix_of(values_ptr, MAP, coords.batch_heads, 1))


@triton.jit
def scale_or_softcap(values_ptr: tl.tensor, MAP: tl.constexpr, FIXED: tl.constexpr, coords: TileCoords) -> tl.tensor:
    """The scale or the soft cap: a load if it is traced, and otherwise the constant `FIXED`."""
    if MAP is None:
        value = tl.full((), FIXED, tl.float32)
    else:
        value = per_head(values_ptr, MAP, coords)
    return value


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """tanh from one exponential. Near 0, where that formula would cancel, it uses a Taylor series."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 16, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def cap_ratio(products: tl.tensor, inputs: Inputs, coords: TileCoords, CALL: tl.constexpr) -> tl.tensor:
    """`products * scale / softcap`, the argument of the soft cap's tanh."""
    scale = scale_or_softcap(inputs.scale, CALL.scale, CALL.fixed_scale, coords)
    return products * (scale / scale_or_softcap(inputs.softcap, CALL.softcap, CALL.fixed_softcap, coords))


@triton.jit
def scores_of(products: tl.tensor, inputs: Inputs, coords: TileCoords, CALL: tl.constexpr) -> tl.tensor:
    """Turns a tile of `q . k` products into scores, before masking.

    The multiply-add is explicit, so that every kernel rounds a score in the same way. In some kernels the compiler
    would otherwise fuse the multiplication with the subtraction of `row_max`, which changes the weight of a large
    score.
    """
    if CALL.capped:
        unscaled = tanh(cap_ratio(products, inputs, coords, CALL))
        factor = scale_or_softcap(inputs.softcap, CALL.softcap, CALL.fixed_softcap, coords)
    else:
        unscaled, factor = products, scale_or_softcap(inputs.scale, CALL.scale, CALL.fixed_scale, coords)
    added = tl.zeros((1, 1), tl.float32)
    if CALL.bias is not None:
        added = _bias(inputs, coords, CALL.bias)
    if CALL.slopes is not None:
        added -= per_head(inputs.slopes, CALL.slopes, coords) * alibi_distance(inputs, coords, CALL)
    for index in tl.static_range(len(CALL.distances)):
        columns, is_valid = relative_columns(inputs.distances[index], coords, CALL.distances[index], CALL)
        relative_ptr = inputs.relative_scores + offsets(
            CALL.relative_scores, panel_index(CALL.relative_scores, coords.batch_heads, 0), coords.rows, columns
        )
        added += tl.load(relative_ptr, mask=is_valid, other=0.0)
    return tl.fma(unscaled, factor, added)


@triton.jit
def _bias(inputs: Inputs, coords: TileCoords, BIAS: tl.constexpr) -> tl.tensor:
    """Loads a tile of the bias in float32. A block that a sparse bias does not store gives 0."""
    rows, columns = coords.rows, coords.columns
    if BIAS.sparse:
        slot = find_slot(inputs.bias_csr, BIAS, coords.batch_head, coords.q_start, coords.kv_start)
        exists = in_bounds(BIAS, rows, columns) & (slot >= 0)
        rows -= coords.q_start // BIAS.block_rows * BIAS.block_rows
        columns -= coords.kv_start // BIAS.block_columns * BIAS.block_columns
    else:
        slot = 0
        if BIAS.rows == 1:
            rows = tl.zeros((1, 1), tl.int32)
        if BIAS.columns == 1:
            columns = tl.zeros((1, 1), tl.int32)
        exists = in_bounds(BIAS, rows, columns)
    bias_ptr = inputs.bias + offsets(BIAS, panel_index(BIAS, coords.batch_heads, slot), rows, columns)
    return tl.load(bias_ptr, mask=exists, other=0.0).to(tl.float32)


@triton.jit
def alibi_distance(inputs: Inputs, coords: TileCoords, CALL: tl.constexpr) -> tl.tensor:
    """`|i - j|` for each entry of the tile.

    Converting every entry to float is slow, so two float vectors are subtracted. Both are measured from the tile's
    first key, which keeps them small enough to be exact.
    """
    rows = coords.rows - coords.kv_start
    if CALL.offset is not None:
        rows += per_head(inputs.offset, CALL.offset, coords)
    return tl.abs(rows.to(tl.float32) - (coords.columns - coords.kv_start).to(tl.float32))


@triton.jit
def relative_columns(positions: tl.tuple, coords: TileCoords, DISTANCES: tl.constexpr, CALL: tl.constexpr) -> tl.tuple:
    """For one relative embedding, the column of `relative_scores` that each score adds, and whether it adds one.

    `positions` holds the queries' array and the keys'. A difference that overflows int32 is clipped like any other.
    """
    rows_ptr = matrix_of(positions[0], DISTANCES.rows, coords.batch_head, 2 * CALL.q.length)
    columns_ptr = matrix_of(positions[1], DISTANCES.columns, coords.batch_head, 2 * CALL.k.length)
    q_pos, kv_pos = per_token(rows_ptr, CALL.q, coords.rows), per_token(columns_ptr, CALL.k, coords.columns)
    has_wrapped = (q_pos - kv_pos > 0) != (q_pos > kv_pos)
    distance = tl.where(has_wrapped, tl.where(q_pos > kv_pos, DISTANCES.high, DISTANCES.low), q_pos - kv_pos)
    column = tl.minimum(tl.maximum(distance, DISTANCES.low), DISTANCES.high) + (DISTANCES.first - DISTANCES.low)
    is_valid = per_token(rows_ptr + CALL.q.length, CALL.q, coords.rows) != 0
    return column, is_valid & (per_token(columns_ptr + CALL.k.length, CALL.k, coords.columns) != 0)


@triton.jit
def apply_dropout(values: tl.tensor, inputs: Inputs, coords: TileCoords, CALL: tl.constexpr) -> tl.tensor:
    """Zeroes the entries that dropout drops. The random bits depend only on the position, not on the tile size."""
    if CALL.seeds is not None:
        seeds_ptr = matrix_of(inputs.seeds, CALL.seeds, coords.batch_heads, 2)
        row_bits = murmur_mix(tl.load(seeds_ptr) ^ coords.rows.to(tl.uint32))
        column_bits = murmur_mix(tl.load(seeds_ptr + 1) ^ coords.columns.to(tl.uint32))
        is_kept = murmur_mix(row_bits + column_bits) >= tl.full((), CALL.dropout_threshold, tl.uint32)
        values = tl.where(is_kept, values, 0.0)
    return values
