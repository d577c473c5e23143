"""The gradients of the score modifiers: bias, scale, soft cap, ALiBi slopes and relative scores.

These kernels run only if one of those gradients is wanted, and they always take the safe path.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.backward import load_resident, recompute, softcap_backward
from jbs_kernels.attention.main_loop import main_loop, tile_row_of
from jbs_kernels.attention.mask import visible
from jbs_kernels.attention.scores import alibi_distance, cap_ratio, relative_columns, tanh
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import TileCoords, tile_coords
from jbs_kernels.common.access import block_origin, in_bounds, offsets

# The partial gradients that `attention_dparams_kernel` writes for each token, in this order.
SUMS = ("bias", "scale", "softcap", "slopes")


@triton.jit
def attention_dparams_kernel(
    raw_inputs: tl.tuple,
    sums_ptr: tl.tensor,
    relative_ptr: tl.tensor,
    CALL: tl.constexpr,
    RELATIVE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """For each resident token, sums its contributions to the gradients in `SUMS` along its tile row.

    If `RELATIVE` is not None, it also writes the gradient of each query's relative scores to `relative_ptr`.
    """
    LENGTH: tl.constexpr = CALL.k.length if CALL.schedule.kv_major else CALL.q.length
    inputs = Inputs(*raw_inputs)
    tile_row = tile_row_of(tl.program_id(0), inputs, CALL, CONFIG)
    resident = load_resident(
        inputs, tile_coords(tile_row.batch_head, tile_row.start, tile_row.start * 0, CALL, CONFIG), CALL
    )
    tokens = tile_row.start + tl.arange(0, CONFIG.block_m)
    relative_rows: tl.tuple = ()
    if RELATIVE is not None:
        rows_ptr = relative_ptr + offsets(RELATIVE, tile_row.batch_head, tokens, tokens * 0)
        for first in range(0, RELATIVE.columns, 32):
            columns = first + tl.arange(0, 32)[None, :]
            tl.store(rows_ptr[:, None] + columns, 0.0, mask=(tokens[:, None] < LENGTH) & (columns < RELATIVE.columns))
        tl.debug_barrier()
        relative_rows = (rows_ptr, tokens < LENGTH)
    zeros = tl.zeros((CONFIG.block_m,), tl.float32)
    sums = main_loop(
        _step, (zeros, zeros, zeros, zeros), (resident, relative_rows), inputs, tile_row, CALL, CONFIG, True, False
    )
    for part in tl.static_range(4):
        tl.store(
            sums_ptr + (tile_row.batch_head.to(tl.int64) * 4 + part) * LENGTH + tokens, sums[part], mask=tokens < LENGTH
        )


@triton.jit
def _step(
    sums: tl.tuple,
    operands: tl.tuple,
    inputs: Inputs,
    coords: TileCoords,
    masked: tl.tensor,
    CALL: tl.constexpr,
    SAFE: tl.constexpr,
) -> tl.tuple:
    """`operands` is the resident tiles, and then either () or what `_add_by_column` takes as `relative_rows`."""
    bias, scale, softcap, slopes = sums
    tile = recompute(operands[0], inputs, coords, masked, CALL, SAFE)
    if CALL.bias is not None:
        bias += tl.sum(tile.dscores, 1)
    if CALL.scale is not None:
        scale += tl.sum(softcap_backward(tile, inputs, coords, CALL) * tile.products, 1)
    if CALL.softcap is not None:
        ratio = cap_ratio(tile.products, inputs, coords, CALL)
        softcap += tl.sum(tile.dscores * tanh(ratio) - softcap_backward(tile, inputs, coords, CALL) * ratio, 1)
    if CALL.slopes is not None:
        slopes -= tl.sum(tile.dscores * alibi_distance(inputs, coords, CALL), 1)
    if len(operands[1]) > 0:
        for index in tl.static_range(len(CALL.distances)):
            columns, is_valid = relative_columns(inputs.distances[index], coords, CALL.distances[index], CALL)
            _add_by_column(operands[1], tile.dscores, columns, is_valid)
    return bias, scale, softcap, slopes


@triton.jit
def _add_by_column(relative_rows: tl.tuple, gradient: tl.tensor, columns: tl.tensor, is_valid: tl.tensor) -> None:
    """Adds each query's score gradients to the relative scores that it read, one column of those at a time.

    Far from the diagonal all distances are clipped, so a tile touches a single column. One thread makes all the
    additions to a row, so they land in a fixed order. `relative_rows` is a pointer to each query's row, and whether
    that query exists.
    """
    rows_ptr, exists = relative_rows
    columns = tl.where(is_valid, columns, -1)
    for column in range(tl.min(tl.where(is_valid, columns, 2**31 - 1)), tl.max(columns) + 1):
        column_sum = tl.sum(tl.where(columns == column, gradient, 0.0), 1)
        tl.atomic_add(rows_ptr + column, column_sum, mask=exists & (column_sum != 0.0), sem="relaxed", scope="cta")


@triton.jit
def attention_dbias_kernel(
    raw_inputs: tl.tuple,
    coordinates: tl.tuple,
    out_ptr: tl.tensor,
    CALL: tl.constexpr,
    OUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """One program sums one tile of the bias's gradient over the batch entries and heads that share it."""
    TILES_M: tl.constexpr = (OUT.panel[0] + CONFIG.block_m - 1) // CONFIG.block_m
    TILES_N: tl.constexpr = (OUT.panel[1] + CONFIG.block_n - 1) // CONFIG.block_n
    PANELS: tl.constexpr = OUT.capacity if OUT.sparse else 1
    inputs = Inputs(*raw_inputs)
    panel = tl.program_id(0) // (TILES_M * TILES_N)
    first_head = panel // PANELS * CALL.schedule.num_summed
    m_start = tl.program_id(0) // TILES_N % TILES_M * CONFIG.block_m
    n_start = tl.program_id(0) % TILES_N * CONFIG.block_n

    acc = tl.zeros((CONFIG.block_m, CONFIG.block_n), tl.float32)
    for summand in range(CALL.schedule.num_summed):
        q_start, kv_start, is_inside = m_start, n_start, True
        if OUT.sparse:
            row, column, is_used = block_origin(coordinates, OUT, first_head + summand, panel % PANELS)
            is_inside = is_used & (row + m_start < OUT.rows) & (column + n_start < OUT.columns)
            q_start = tl.where(is_inside, row + m_start, 0)
            kv_start = tl.where(is_inside, column + n_start, 0)
        coords = tile_coords(first_head + summand, q_start, kv_start, CALL, CONFIG)
        if is_inside & (tl.max(visible(inputs, coords, CALL).to(tl.int32)) > 0):
            acc += recompute(load_resident(inputs, coords, CALL), inputs, coords, True, CALL, True).dscores

    rows = m_start + tl.arange(0, CONFIG.block_m)[:, None]
    columns = n_start + tl.arange(0, CONFIG.block_n)[None, :]
    if OUT.sparse:
        tl.store(out_ptr + offsets(OUT, panel, rows, columns), acc)
    else:
        tl.store(out_ptr + offsets(OUT, panel, rows, columns), acc, mask=in_bounds(OUT, rows, columns))
