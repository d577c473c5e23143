"""The gradients of the arrays that the score function reads. These kernels run only if such a gradient is wanted.

After the score, their `CALL.score` gives two outputs for each array: the score's derivative, and the index if the array
is a table. Every result has the same bits on every run:

| The array has an entry for each | How its gradient is summed |
|---|---|
| Head, row or column | Along the tile row, in registers |
| Distance | Along each tile's diagonals, and then into an array that only this program writes |
| Score | By `attention_dbias_kernel`, which has a program for each tile |
| Index (a table) | By atomic adds of 64-bit integers, whose order does not matter. An earlier pass finds their scale. |
"""

import triton
import triton.language as tl

from jbs_kernels.attention.backward import load_resident, recompute
from jbs_kernels.attention.main_loop import main_loop, tile_row_of
from jbs_kernels.attention.mask import visible
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import TileCoords, matrix_of, tile_coords
from jbs_kernels.common.access import block_origin, in_bounds, offsets


@triton.jit
def attention_dparams_kernel(
    raw_inputs: tl.tuple, scales: tl.tuple, results: tl.tuple, CALL: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """Adds to the zeroed `results`, which has (sums for each resident token, another array) for each gradient.

    Each matrix has `CALL.schedule.workers` programs, which take its tile rows in turn. `scales` is empty, except in the
    pass that adds to tables. The caller multiplies the results by `CALL.scale`.
    """
    SCHED: tl.constexpr = CALL.schedule
    LENGTH: tl.constexpr = CALL.k.length if SCHED.kv_major else CALL.q.length
    inputs = Inputs(*raw_inputs)
    first = tl.program_id(0) // SCHED.workers * SCHED.tile_rows
    for work_index in range(first + tl.program_id(0) % SCHED.workers, first + SCHED.tile_rows, SCHED.workers):
        tile_row = tile_row_of(work_index, inputs, CALL, CONFIG)
        resident = load_resident(
            inputs, tile_coords(tile_row.batch_head, tile_row.start, tile_row.start * 0, CALL, CONFIG), CALL
        )
        sums: tl.tuple = ()
        for _ in tl.static_range(len(CALL.gradients)):
            sums = sums + (tl.zeros((CONFIG.block_m,), tl.float32),)
        sums = main_loop(_step, sums, (resident, scales, results), inputs, tile_row, CALL, CONFIG, False, False)
        tokens = tile_row.start + tl.arange(0, CONFIG.block_m)
        for index in tl.static_range(len(sums)):
            tl.store(
                results[index][0] + tile_row.batch_head.to(tl.int64) * LENGTH + tokens,
                sums[index],
                mask=tokens < LENGTH,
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
    resident, scales, results = operands
    tile = recompute(resident, inputs, coords, masked, CALL, True)
    counts = tile.is_seen
    if CALL.q.partial_tile:
        counts &= coords.rows < CALL.q.length
    new_sums: tl.tuple = ()
    for index in tl.static_range(len(CALL.gradients)):
        gradient = tl.where(counts, tile.dscores * tile.derivatives[2 * index], 0.0)
        places, total = tl.broadcast(tile.derivatives[2 * index + 1], gradient)[0], sums[index]
        if CALL.gradients[index].kind == "distance":
            _add_diagonals(results[index][1], gradient, coords, CALL.gradients[index])
        elif CALL.gradients[index].kind != "table":
            total += tl.sum(gradient, 1)
        elif len(scales) == 0:
            total += _measure(results[index][1], gradient, places, coords, CALL.gradients[index])
        else:
            _add_to_table(results[index][1], scales[index], gradient, places, coords, CALL.gradients[index])
        new_sums = new_sums + (total,)
    return new_sums


@triton.jit
def _add_diagonals(sums_ptr: tl.tensor, gradient: tl.tensor, coords: TileCoords, X: tl.constexpr) -> None:
    """Rotates each row so that a diagonal becomes a column, and sums the columns. The tile is square.

    The sums are added `block_n` at a time at multiples of `block_n`, so one thread makes all the additions to an entry.
    """
    N: tl.constexpr = gradient.shape[1]
    lanes = tl.arange(0, N)
    differences = lanes[:, None] - lanes[None, :]
    rotated = tl.gather(gradient, differences & (N - 1), 1)
    first_ptr = sums_ptr + tl.program_id(0).to(tl.int64) * X.length + (X.origin + coords.q_start - coords.kv_start)
    is_below = differences >= 0
    above, below = tl.sum(tl.join(tl.where(is_below, 0.0, rotated), tl.where(is_below, rotated, 0.0)), 0).split()
    tl.atomic_add(first_ptr - N + lanes, above, sem="relaxed", scope="cta")
    tl.atomic_add(first_ptr + lanes, below, sem="relaxed", scope="cta")


@triton.jit
def _measure(
    flags_ptr: tl.tensor, gradient: tl.tensor, places: tl.tensor, coords: TileCoords, X: tl.constexpr
) -> tl.tensor:
    """Sums the sizes of each row's finite gradients. Any other gradient sets its entry of `flags_ptr` to NaN."""
    is_finite = tl.abs(gradient) < float("inf")
    if tl.min(is_finite.to(tl.int32)) == 0:
        tl.store(matrix_of(flags_ptr, X.batch_map, coords.batch_head, X.length) + places, float("nan"), mask=~is_finite)
    return tl.sum(tl.where(is_finite, tl.abs(gradient), 0.0), 1)


@triton.jit
def _add_to_table(
    sums_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    gradient: tl.tensor,
    places: tl.tensor,
    coords: TileCoords,
    X: tl.constexpr,
) -> None:
    """Adds in fixed point to one of `X.copies` tables, which keeps the programs from all waiting for the same entry.

    Far from the diagonal, a row often reads a single entry, and then takes a single addition.
    """
    table_ptr = matrix_of(sums_ptr.to(tl.pointer_type(tl.int64)), X.batch_map, coords.batch_head, X.copies * X.length)
    table_ptr += tl.program_id(0) % X.copies * X.length
    is_added = (tl.abs(gradient) < float("inf")) & (gradient != 0.0)
    values = tl.where(is_added, gradient, 0.0) * tl.load(matrix_of(scale_ptr, X.batch_map, coords.batch_head, 1))
    last = tl.max(tl.where(is_added, places, -1), 1)
    if tl.max((is_added & (places != last[:, None])).to(tl.int32)) == 0:
        tl.atomic_add(table_ptr + last, tl.sum(values, 1).to(tl.int64), mask=last >= 0, sem="relaxed")
    else:
        tl.atomic_add(table_ptr + places, values.to(tl.int64), mask=is_added, sem="relaxed")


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
            tile = recompute(load_resident(inputs, coords, CALL), inputs, coords, True, CALL, True)
            acc += tl.where(tile.is_seen, tile.dscores * tile.derivatives[0], 0.0) * CALL.scale

    rows = m_start + tl.arange(0, CONFIG.block_m)[:, None]
    columns = n_start + tl.arange(0, CONFIG.block_n)[None, :]
    if OUT.sparse:
        tl.store(out_ptr + offsets(OUT, panel, rows, columns), acc)
    else:
        tl.store(out_ptr + offsets(OUT, panel, rows, columns), acc, mask=in_bounds(OUT, rows, columns))
