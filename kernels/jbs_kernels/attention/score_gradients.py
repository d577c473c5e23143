"""The gradients of what is added to the scores or scales them. These kernels run only if one is asked for."""

import triton
import triton.language as tl

from jbs_kernels.attention.backward import own_side, recompute, through_cap
from jbs_kernels.attention.main_loop import line_of, main_loop
from jbs_kernels.attention.mask import visible
from jbs_kernels.attention.scores import cap_ratio, logit_columns, separation, tanh
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import Place, place_at
from jbs_kernels.common.access import in_bounds, offsets, slot_corner

# What `line_sums_kernel` writes for each token, in this order.
SUMS = ("bias", "scale", "softcap", "slopes")


@triton.jit
def attention_dparams_kernel(
    given: tl.tuple,
    sums_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    CALL: tl.constexpr,
    LOGITS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """For each token of a line, its share of the gradients in `SUMS`; and, with `LOGITS`, that of its logits."""
    LENGTH: tl.constexpr = CALL.k.length if CALL.schedule.flipped else CALL.q.length
    inputs = Inputs(*given)
    line = line_of(tl.program_id(0), inputs, CALL, CONFIG)
    held = own_side(inputs, place_at(line.number, line.start, line.start * 0, CALL, CONFIG), CALL)
    tokens = line.start + tl.arange(0, CONFIG.block_m)
    bins: tl.tuple = ()
    if LOGITS is not None:
        rows_ptr = logits_ptr + offsets(LOGITS, line.number, tokens, tokens * 0)
        for first in range(0, LOGITS.columns, 32):
            columns = first + tl.arange(0, 32)[None, :]
            tl.store(rows_ptr[:, None] + columns, 0.0, mask=(tokens[:, None] < LENGTH) & (columns < LOGITS.columns))
        tl.debug_barrier()
        bins = (rows_ptr, tokens < LENGTH)
    zeros = tl.zeros((CONFIG.block_m,), tl.float32)
    sums = main_loop(_step, (zeros, zeros, zeros, zeros), (held, bins), inputs, line, CALL, CONFIG, True, False)
    for part in tl.static_range(4):
        tl.store(sums_ptr + (line.number.to(tl.int64) * 4 + part) * LENGTH + tokens, sums[part], mask=tokens < LENGTH)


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
    bias, scale, softcap, slopes = sums
    tile = recompute(held[0], inputs, place, masked, CALL, CAREFUL)
    if CALL.bias is not None:
        bias += tl.sum(tile.to_scores, 1)
    if CALL.scale is not None:
        scale += tl.sum(through_cap(tile, inputs, place, CALL) * tile.products, 1)
    if CALL.softcap is not None:
        ratio = cap_ratio(tile.products, inputs, place, CALL)
        softcap += tl.sum(tile.to_scores * tanh(ratio) - through_cap(tile, inputs, place, CALL) * ratio, 1)
    if CALL.slopes is not None:
        slopes -= tl.sum(tile.to_scores * separation(inputs, place, CALL), 1)
    if len(held[1]) > 0:
        for index in tl.static_range(len(CALL.distances)):
            columns, is_valid = logit_columns(inputs.distances[index], place, CALL.distances[index], CALL)
            _add_by_column(held[1], tile.to_scores, columns, is_valid)
    return bias, scale, softcap, slopes


@triton.jit
def _add_by_column(bins: tl.tuple, gradient: tl.tensor, columns: tl.tensor, is_valid: tl.tensor) -> None:
    """Adds each row's gradient to the logits that it read, one column at a time. Far from the diagonal there is one.

    One thread makes all the additions to a row, so they land in a fixed order.
    """
    rows_ptr, exists = bins
    columns = tl.where(is_valid, columns, -1)
    for column in range(tl.min(tl.where(is_valid, columns, 2**31 - 1)), tl.max(columns) + 1):
        share = tl.sum(tl.where(columns == column, gradient, 0.0), 1)
        tl.atomic_add(rows_ptr + column, share, mask=exists & (share != 0.0), sem="relaxed", scope="cta")


@triton.jit
def attention_dbias_kernel(
    given: tl.tuple,
    coordinates: tl.tuple,
    out_ptr: tl.tensor,
    CALL: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """One program sums one tile of the bias's gradient over the batch entries and heads that share it."""
    DOWN: tl.constexpr = (OUT.panel[0] + CONFIG.block_m - 1) // CONFIG.block_m
    ACROSS: tl.constexpr = (OUT.panel[1] + CONFIG.block_n - 1) // CONFIG.block_n
    PANELS: tl.constexpr = OUT.capacity if OUT.sparse else 1
    inputs = Inputs(*given)
    panel = tl.program_id(0) // (DOWN * ACROSS)
    first = panel // PANELS * CALL.schedule.members
    down = tl.program_id(0) // ACROSS % DOWN * CONFIG.block_m
    across = tl.program_id(0) % ACROSS * CONFIG.block_n

    sums = tl.zeros((CONFIG.block_m, CONFIG.block_n), tl.float32)
    for member in range(CALL.schedule.members):
        top, left, is_inside = down, across, True
        if OUT.sparse:
            row, column, is_used = slot_corner(coordinates, OUT, first + member, panel % PANELS)
            is_inside = is_used & (row + down < OUT.rows) & (column + across < OUT.columns)
            top = tl.where(is_inside, row + down, 0)
            left = tl.where(is_inside, column + across, 0)
        place = place_at(first + member, top, left, CALL, CONFIG)
        if is_inside & (tl.max(visible(inputs, place, CALL).to(tl.int32)) > 0):
            sums += recompute(own_side(inputs, place, CALL), inputs, place, True, CALL, True).to_scores

    rows = down + tl.arange(0, CONFIG.block_m)[:, None]
    columns = across + tl.arange(0, CONFIG.block_n)[None, :]
    if OUT.sparse:
        tl.store(out_ptr + offsets(OUT, panel, rows, columns), sums)
    else:
        tl.store(out_ptr + offsets(OUT, panel, rows, columns), sums, mask=in_bounds(OUT, rows, columns))
