"""Coordinates, masking, function arrays and NaN reporting for the consumer warpgroups of Hopper's attention kernels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.attention.hopper_producer import Pipelines, Step, WorkTile
from jbs_kernels.attention.mask import CELL, visible
from jbs_kernels.attention.scores import read_arrays, run
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import TileCoords
from jbs_kernels.attention.work_items import in_sequence, work_item
from jbs_kernels.hopper.wgmma import WGMMA_M, accumulator_layout, per_row_like


@gluon.jit
def warpgroup_coords(
    work: WorkTile, batch_head: gl.tensor, n_start: gl.tensor, COLUMNS: gl.constexpr, CALL: gl.constexpr
) -> TileCoords:
    """The coordinates of a warpgroup's `[64, COLUMNS]` tile, in the register layout of a WGMMA accumulator."""
    m_lanes = gl.arange(0, WGMMA_M, gl.SliceLayout(1, accumulator_layout(COLUMNS)))
    m_tokens = work.start + m_lanes[:, None]
    lanes = gl.arange(0, COLUMNS, gl.SliceLayout(0, accumulator_layout(COLUMNS)))
    # Two bits of a column index come from the thread's lane. Hiding that from LLVM stops it from keeping every column
    # index in a register for the whole kernel.
    first = _opaque(n_start + (lanes & 6))
    n_tokens = gl.max_contiguous(gl.multiple_of(first & (6 - COLUMNS) | lanes & -7, 2), 2)[None, :]
    # A thread's two rows are 8 apart, as are its pairs of columns, so it meets most distances twice. Writing each as
    # one register plus a constant lets the compiler see that, and do a distance's work once.
    ahead = _opaque((work.start + (m_lanes & -9))[:, None] - first[None, :])
    steps = (m_lanes & 8)[:, None] - (lanes & -7)[None, :]
    if CALL.schedule.kv_major:
        coords = TileCoords(batch_head, batch_head, n_start, work.start, n_tokens, m_tokens, (_opaque(-ahead), -steps))
    else:
        coords = TileCoords(batch_head, batch_head, work.start, n_start, m_tokens, n_tokens, (ahead, steps))
    return coords


@gluon.jit
def _opaque(values: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], gl.int32, True, 1)


@gluon.jit
def step_coords(work: WorkTile, step: Step, COLUMNS: gl.constexpr, CALL: gl.constexpr) -> TileCoords:
    batch_head = step.batch_head if CALL.schedule.num_summed > 1 else work.matrix
    return warpgroup_coords(work, batch_head, step.n_start, COLUMNS, CALL)


@gluon.jit
def function_values(
    pipes: Pipelines, slot: gl.tensor, inputs: Inputs, work: WorkTile, coords: TileCoords, CALL: gl.constexpr
) -> gl.tuple:
    """What the score function and dropout read for a tile. A step calls this while `q @ k.T` runs."""
    values = read_arrays(CALL.score, inputs.score, coords)
    if CALL.staged is not None:  # It replaces the load from global memory, which the compiler then drops.
        tiles = pipes.streamed_tiles[len(pipes.streamed_tiles) - 1]
        ROW_GROUPS: gl.constexpr = tiles.shape[0] // pipes.streamed.full.shape[0]
        tile = tiles.index(slot * ROW_GROUPS + (work.start // WGMMA_M & ROW_GROUPS - 1))
        if CALL.schedule.kv_major:
            tile = tile.permute((1, 0))
        values = values[: CALL.staged] + (tile.load(accumulator_layout(tile.shape[1])),) + values[CALL.staged + 1 :]
    return values, read_arrays(CALL.dropout, inputs.dropout, coords)


@gluon.jit
def apply_mask(scores: gl.tensor, inputs: Inputs, work: WorkTile, step: Step, CALL: gl.constexpr) -> gl.tensor:
    """Sets the scores that the mask hides to -inf, if the producer warp marked this step as needing it."""
    if CALL.schedule.masked_spans > 0:
        if step.is_masked:
            tile, item = step_coords(work, step, scores.shape[1], CALL), work_item(inputs, work.start, CALL)
            is_visible = visible(inputs, in_sequence(tile, item, CALL), CALL, _bitmap_bits)
            scores = select(is_visible, scores, float("-inf"))
    return scores


@gluon.jit
def _bitmap_bits(pointers: gl.tuple, coords: TileCoords, CALL: gl.constexpr) -> gl.tensor:
    """Unpacks a tile of a bitmap, 16 streamed tokens at a time. The compiler knows which registers those are."""
    HEIGHT: gl.constexpr = (CALL.q.length + CELL - 1) // CELL
    WIDTH: gl.constexpr = (CALL.k.length + CELL - 1) // CELL
    streamed = coords.rows if CALL.schedule.kv_major else coords.columns
    found = (coords.rows + coords.columns) * 0  # each entry's slot if kv_major, and otherwise its word
    for first in gl.static_range(0, streamed.numel, CELL):
        query = (coords.q_start + first) if CALL.schedule.kv_major else coords.rows
        key = coords.columns if CALL.schedule.kv_major else (coords.kv_start + first)
        own = gl.load(pointers[0] + gl.minimum(query >> 4, HEIGHT - 1) * WIDTH + gl.minimum(key >> 4, WIDTH - 1))
        if not CALL.schedule.kv_major:
            own = gl.load(pointers[1] + own * CELL + (query & CELL - 1)).to(gl.int32)
        found = gl.where(streamed & (streamed.numel - CELL) == first, own, found)
    if CALL.schedule.kv_major:
        found = gl.load(pointers[1] + found * CELL + (coords.rows & CELL - 1)).to(gl.int32)
    return found & 1 << (coords.columns & CELL - 1) != 0


@gluon.jit
def select(condition: gl.tensor, a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """`where` on float32, as one instruction. LLVM would split it by condition, or move it past a rounding."""
    return gl.inline_asm_elementwise("selp.f32 $0, $1, $2, $3;", "=f,f,f,b", [a, b, condition], gl.float32, True, 1)


@gluon.jit
def drop(values: gl.tensor, of_dropout: gl.tuple, coords: TileCoords, CALL: gl.constexpr) -> gl.tensor:
    """Zeroes the entries that dropout drops."""
    if CALL.dropout is not None:
        values = select(run(CALL.dropout, of_dropout, coords, values)[0], values, 0.0)
    return values


@gluon.jit
def report_nan(
    acc: gl.tuple, counters_ptr: gl.tensor, work: WorkTile, CONFIG: gl.constexpr, is_row: gl.tensor = None
) -> None:
    """Flags the tile row for `jbs_kernels.attention.nan_retry` if a chunk of `acc` has NaN, in a row that counts."""
    checksum = gl.sum(acc[0], 1)
    for chunk in gl.static_range(1, len(acc)):
        checksum += per_row_like(gl.sum(acc[chunk], 1), acc[0])
    if is_row is not None:
        checksum = gl.where(per_row_like(is_row, acc[0]), checksum, 0.0)
    flags_ptr = counters_ptr + gl.zeros(checksum.shape, gl.int32, checksum.type.layout)
    gl.store(flags_ptr + 1, 1, mask=checksum != checksum)
    gl.store(flags_ptr + 2 + work.work_index // CONFIG.num_slices, 1, mask=checksum != checksum)
