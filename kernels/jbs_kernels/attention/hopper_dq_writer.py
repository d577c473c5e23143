"""The writer warps of Hopper's fused backward kernel, which add each step's tile to a float32 dQ through TMA.

Each tile of dQ has a counter in global memory, which starts at 0. A tile row tells others that it has written the tile
by raising that to its own index plus `WRITTEN`. The first row to write stores instead of adding, so dQ needs no zeros.

With `CONFIG.is_ordered`, a row waits for the nearest earlier row that visits the tile, so the sums have a fixed order.
The rows then start from their last query, so that each follows closely behind the one before. Otherwise the row that
comes first claims the tile by raising its counter to `CLAIMED`, and the others wait only for that row.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from jbs_kernels.attention.hopper_producer import Pipelines, next_work_tile, read_step, row_ranges_of
from jbs_kernels.attention.hopper_recompute import DELTA
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.common.access import batch_index
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.ptx import emit
from jbs_kernels.hopper.wgmma import WGMMA_M

BOX_COLUMNS = gl.constexpr(32)  # of dQ, in one TMA box
CLAIMED, WRITTEN = gl.constexpr(1), gl.constexpr(2)


class Staging(NamedTuple):
    """Carries each warpgroup's half of a tile of dQ to the writers.

    A half has one buffer, but its pipeline has a stage for each writer.
    """

    halves: gl.shared_memory_descriptor  # in `wgmma.register_order`
    pipelines: gl.tuple


@gluon.jit
def new_staging() -> Staging:
    halves = gl.allocate_shared_memory(gl.float32, [2, WGMMA_M, WGMMA_M], wgmma.register_order(WGMMA_M))
    return Staging(halves, (pipeline.new_pipeline(2, 1, 4), pipeline.new_pipeline(2, 1, 4)))


@gluon.jit
def acquire_half(staging: Staging, count: gl.tensor, WARPGROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    """Returns a warpgroup's buffer, once the writers have taken the halves of `count` steps from it."""
    pipeline.producer_acquire(staging.pipelines[WARPGROUP], count + 1)
    return staging.halves.index(WARPGROUP)


@gluon.jit
def stage_half(staging: Staging, dq: gl.tensor, count: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    buffer = acquire_half(staging, count, WARPGROUP)
    buffer.reinterpret(gl.float32, dq.shape, wgmma.register_order(dq.shape[1])).store(dq)


@gluon.jit
def commit_half(staging: Staging, count: gl.tensor, is_wanted: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    """Hands a step's staged half to its writer."""
    fence_async_shared()
    pipeline.warp_commit(staging.pipelines[WARPGROUP], count & 1, is_wanted)


@gluon.jit
def writer_warp(
    pipes: Pipelines,
    inputs: Inputs,
    staging: Staging,
    dq: tma.tensor_descriptor,
    counters_ptr: gl.tensor,
    PARITY: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Serves every second step, since raising a counter takes most of a step. The counters follow the NaN flags."""
    QUERY_TILES: gl.constexpr = (CALL.q.length + CONFIG.block_n - 1) // CONFIG.block_n
    turns_ptr = counters_ptr + 2 + CALL.schedule.matrices * CALL.schedule.tile_rows
    count, end, rows_done = PARITY, 0, 0
    work = next_work_tile(pipes, rows_done, 0, CONFIG)
    while work.work_index >= 0:
        end += work.steps
        while count < end:
            step = read_step(pipes, pipeline.consumer_wait(pipes.streamed, count), CONFIG)
            pipeline.consumer_release(pipes.streamed, pipeline.stage_of(pipes.streamed, count))
            row, column = work.start // CONFIG.block_m, step.n_start // CONFIG.block_n
            tile = batch_index(step.batch_head, CALL.statistics[DELTA]) * QUERY_TILES + column
            if CONFIG.is_ordered:
                previous = _previous_row(row_ranges_of(inputs, step.batch_head, CALL), row, column)
                is_first = previous < 0
                if not is_first:
                    _wait_until(turns_ptr + tile, previous + WRITTEN)
            else:
                is_first = _claim(turns_ptr + tile, staging, count)
            _write(staging, dq, tile, is_first, count, CALL)
            if CONFIG.is_ordered or is_first:
                emit("cp.async.bulk.wait_group 0;")  # `store_wait` awaits only the reads.
                gl.atomic_max(turns_ptr + tile, row + WRITTEN, sem="release")
            count += 2
        rows_done += 1
        work = next_work_tile(pipes, rows_done, 0, CONFIG)


@gluon.jit
def _previous_row(ranges_ptr: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tensor:
    """The nearest row before `row` that visits a tile, or -1. It searches back 32 rows at a time."""
    UNKNOWN: gl.constexpr = -2
    rows, found = row - 1 - gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])), UNKNOWN
    while found == UNKNOWN:
        begin, end, furthest = [gl.load(ranges_ptr + 3 * rows + field, rows >= 0, 0) for field in (0, 1, 2)]
        found = gl.max(gl.where((begin <= column) & (column < end), rows, gl.where(column < furthest, UNKNOWN, -1)), 0)
        rows -= 32
    return found


@gluon.jit
def _claim(counter_ptr: gl.tensor, staging: Staging, count: gl.tensor) -> gl.tensor:
    """Returns whether this row is the first to come to a tile. If not, waits until that one has written it.

    A row claims a tile only once the other writer has passed its own wait, so two rows cannot wait for each other.
    """
    seen = gl.atomic_add(counter_ptr, 0, sem="acquire")
    if seen == 0:
        pipeline.consumer_wait(staging.pipelines[0], count)
        seen = gl.atomic_max(counter_ptr, CLAIMED, sem="acquire")
    if seen == CLAIMED:
        _wait_until(counter_ptr, WRITTEN)
    return seen == 0


@gluon.jit
def _write(
    staging: Staging,
    dq: tma.tensor_descriptor,
    tile: gl.tensor,
    is_first: gl.tensor,
    count: gl.tensor,
    CALL: gl.constexpr,
) -> None:
    """Stores or adds a step's two halves, as each is staged."""
    BOXES: gl.constexpr = (CALL.q.head_dim + BOX_COLUMNS - 1) // BOX_COLUMNS
    PER_HALF: gl.constexpr = CALL.q.padded_dim // 2 // BOX_COLUMNS
    boxes = staging.halves.reinterpret(gl.float32, [4] + dq.block_shape, dq.layout)
    emit("fence.proxy.async.global;")  # TMA must come after the writes that the counter stands for.
    for half in gl.static_range(2):
        stage = pipeline.consumer_wait(staging.pipelines[half], count)
        for box in gl.static_range(min(PER_HALF, BOXES - half * PER_HALF)):
            place, source = (tile * BOXES + half * PER_HALF + box, 0, 0), boxes.index(2 * half + box)
            if is_first:
                tma.async_store(dq, place, source)
            else:
                tma.async_atomic_add(dq, place, source)
        tma.store_wait(0)
        pipeline.consumer_release(staging.pipelines[half], stage)


@gluon.jit
def _wait_until(counter_ptr: gl.tensor, least: gl.tensor) -> None:
    """Spins until a counter in global memory has reached `least`."""
    PTX: gl.constexpr = """{ .reg .pred early; again: ld.acquire.gpu.global.b32 $0, [$1];
    setp.lt.s32 early, $0, $2; @early bra again; }"""
    gl.inline_asm_elementwise(PTX, "=&r,l,r", [counter_ptr, least], gl.int32, is_pure=False, pack=1)
