"""The stored blocks of a product of dense matrices. A job is a group of blocks in one block row.

With blocks of 128 rows the warpgroups lie one above the other and share their tile of B. With blocks of 64 they lie
side by side and share their tile of A. Then the slots fill shared memory, so a warpgroup's result leaves through its
part of the job's last slot. A warpgroup whose part of a group is at most half full works at half the width.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from jbs_kernels.common.access import clamp, indices_of, nan_if_overflowed, panel_index, slot_corner
from jbs_kernels.hopper import pipeline
from jbs_kernels.hopper.gemm import (
    STAGED,
    WGMMA_N,
    GemmStorage,
    issue_wgmma,
    new_storage,
    subtiles_of,
    take_work,
    tma_coordinates,
)
from jbs_kernels.hopper.wgmma import WGMMA_M, new_accumulator, new_tiles, tma_store

# How many steps before the end of a job the next is drawn.
LEAD = gl.constexpr(4)


class Job(NamedTuple):
    matrix: gl.tensor  # -1 when the work has run out
    row: gl.tensor
    first: gl.tensor  # the slot of the group's first block
    width: gl.tensor  # how many of the tile's columns are in use
    steps: gl.tensor


@gluon.jit
def hopper_sddmm_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """`tables` holds the result's coordinates, its groups' first and last slots, and any overflow flags."""
    tickets_ptr, out = written
    storage = new_storage(sources, SPEC, CONFIG)
    staging = new_tiles(2 * STAGED, out) if CONFIG.block_m > WGMMA_M else storage.b_tiles
    gl.warp_specialize(
        [
            (_consumer_warpgroup, (storage, tables, out, staging, 0, SPEC, CONFIG)),
            (_consumer_warpgroup, (storage, tables, out, staging, 1, SPEC, CONFIG)),
            (_producer_warp, (storage, sources, tables, SPEC, CONFIG)),
            (_scheduler_warp, (storage, tables, tickets_ptr, SPEC, CONFIG)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )


@gluon.jit
def _scheduler_warp(
    storage: GemmStorage, tables: gl.tuple, tickets_ptr: gl.tensor, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    ticket, count = gl.program_id(0), 0
    while ticket < SPEC.work_tiles:
        job = _job(ticket, tables, SPEC, CONFIG)
        if job.width > 0:
            pipeline.post(storage.work, job)
            count += 1
            pipeline.producer_acquire(storage.work.pipeline, count)
        ticket = pipeline.next_work_index(tickets_ptr)
    pipeline.post(storage.work, (-1, 0, 0, 0, 0))


@gluon.jit
def _job(ticket: gl.tensor, tables: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> Job:
    OUT: gl.constexpr = SPEC.out
    DOWN: gl.constexpr = OUT.block_rows // CONFIG.block_m
    matrix, group = ticket // (DOWN * SPEC.groups), ticket // DOWN % SPEC.groups
    first = gl.load(indices_of(tables[1][0], OUT, matrix * SPEC.summed, SPEC.groups) + group)
    last = gl.load(indices_of(tables[1][1], OUT, matrix * SPEC.summed, SPEC.groups) + group)
    members = clamp(gl.minimum(last, OUT.capacity - 1) + 1 - first, CONFIG.block_n // OUT.block_columns)
    row, _, is_used = slot_corner(tables[0], OUT, matrix * SPEC.summed, clamp(first, OUT.capacity - 1))
    width = gl.where(first >= 0, members * OUT.block_columns, 0)
    steps = gl.where(is_used, SPEC.summed * ((SPEC.a.columns + CONFIG.block_k - 1) // CONFIG.block_k), 0)
    return Job(matrix, row + ticket % DOWN * CONFIG.block_m, first, width, steps)


@gluon.jit
def _producer_warp(
    storage: GemmStorage, sources: gl.tuple, tables: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    count, jobs = 0, 0
    job = Job(*pipeline.collect(storage.work, jobs))
    while job.matrix >= 0:
        finish = count + job.steps
        pipeline.consumer_release(storage.work.pipeline, 0, job.steps <= LEAD)
        columns: gl.tuple = ()
        for member in gl.static_range(CONFIG.block_n // SPEC.out.block_columns):
            place = gl.minimum(job.first + member, SPEC.out.capacity - 1)
            columns = columns + (slot_corner(tables[0], SPEC.out, job.matrix * SPEC.summed, place)[1],)
        for term in range(SPEC.summed):
            for step in range(job.steps // SPEC.summed):
                batch = job.matrix * SPEC.summed + term
                _send(storage, sources, job, columns, batch, step * CONFIG.block_k, count, SPEC, CONFIG)
                count += 1
                pipeline.consumer_release(storage.work.pipeline, 0, finish - count == LEAD)
        if job.steps == 0:  # It takes a step all the same, on whatever the slot holds.
            mbarrier.arrive(storage.stages.full.index(pipeline.producer_acquire(storage.stages, count)))
            count += 1
        jobs += 1
        job = Job(*pipeline.collect(storage.work, jobs))


@gluon.jit
def _send(
    storage: GemmStorage,
    sources: gl.tuple,
    job: Job,
    columns: gl.tuple,
    batch: gl.tensor,
    k: gl.tensor,
    count: gl.tensor,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Loads one step. `columns` has the first column of each block of the group."""
    DOWN: gl.constexpr = CONFIG.block_m // WGMMA_M
    ACROSS: gl.constexpr = CONFIG.block_n // WGMMA_N
    PIECE: gl.constexpr = SPEC.out.block_columns
    slot = pipeline.producer_acquire(storage.stages, count)
    barrier = storage.stages.full.index(slot)
    for pieces in gl.static_range(1, len(columns) + 1):
        mbarrier.expect(barrier, 2 * (CONFIG.block_m + pieces * PIECE) * CONFIG.block_k, job.width == pieces * PIECE)
    for part in gl.static_range(DOWN):
        corner = tma_coordinates(SPEC.a, panel_index(SPEC.a, batch, 0), job.row + part * WGMMA_M, k)
        tma.async_load(sources[0], corner, barrier, storage.a_tiles.index(slot * DOWN + part))
    for piece in gl.static_range(len(columns)):
        tile = storage.b_tiles.index(slot * ACROSS + piece * PIECE // WGMMA_N)
        tile = tile.slice(piece * PIECE % WGMMA_N, PIECE, 1 if SPEC.b.transposed else 0)
        corner = tma_coordinates(SPEC.b, panel_index(SPEC.b, batch, 0), columns[piece], k)
        tma.async_load(sources[1], corner, barrier, tile, piece * PIECE < job.width)


@gluon.jit
def _consumer_warpgroup(
    storage: GemmStorage,
    tables: gl.tuple,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    LEFT: gl.constexpr = GROUP * (CONFIG.block_n - WGMMA_N)
    count, jobs = 0, 0
    job = Job(*take_work(storage, jobs))
    while job.matrix >= 0:
        work = storage, tables, out, staging, job, count
        if job.width > LEFT + WGMMA_N // 2:
            _sum_job(work, WGMMA_N, GROUP, SPEC, CONFIG)
        else:
            _sum_job(work, WGMMA_N // 2, GROUP, SPEC, CONFIG)
        count += gl.maximum(job.steps, 1)
        jobs += 1
        job = Job(*take_work(storage, jobs))
    tma.store_wait(0)


@gluon.jit
def _sum_job(
    work: gl.tuple, COLUMNS: gl.constexpr, GROUP: gl.constexpr, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    storage, tables, out, staging, job, count = work
    IS_WIDE: gl.constexpr = CONFIG.block_m == WGMMA_M
    TOP: gl.constexpr = GROUP * (CONFIG.block_m - WGMMA_M)
    total = new_accumulator(COLUMNS)
    end = count + gl.maximum(job.steps, 1)
    last = pipeline.stage_of(storage.stages, end - 1)
    for step in range(count, end):
        pending = issue_wgmma(
            storage, pipeline.consumer_wait(storage.stages, step), total, step > count, GROUP, SPEC, CONFIG
        )
        total = warpgroup_mma_wait(1, (pending,))
        if IS_WIDE:
            if step == count:
                tma.store_wait(0)
        # A wide job's last slot is given back here, in the next job's first step.
        pipeline.consumer_release(
            storage.stages, pipeline.stage_of(storage.stages, step - 1), step > (0 if IS_WIDE else count)
        )
    total = warpgroup_mma_wait(0, (total,))
    if not IS_WIDE:
        pipeline.consumer_release(storage.stages, last)
    total = gl.where(job.steps > 0, total, 0.0)
    if len(tables[2]) > 0:
        total = nan_if_overflowed(total, tables[2][0], job.matrix)
    if IS_WIDE:
        gl.barrier()  # Every warp has read the last slot.
    chunks = subtiles_of(total)
    for index in gl.static_range(len(chunks)):
        if IS_WIDE:
            squares = staging.index(2 * last + GROUP)._reinterpret(out.dtype, [4, WGMMA_M, WGMMA_M], staging.layout)
            tile = squares.index(index)
        else:
            tile = staging.index(GROUP * STAGED + index % STAGED)
        _store(chunks[index], out, tile, job, TOP, GROUP * (CONFIG.block_n - WGMMA_N) + index * WGMMA_M, SPEC, CONFIG)


@gluon.jit
def _store(
    values: gl.tensor,
    out: tma.tensor_descriptor,
    tile: gl.shared_memory_descriptor,
    job: Job,
    TOP: gl.constexpr,
    LEFT: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    OUT: gl.constexpr = SPEC.out
    if job.width > LEFT:
        slot = job.first + LEFT // OUT.block_columns
        if CONFIG.block_m > WGMMA_M:
            # After a group with an odd number of squares, the next job starts on the tile that was written last.
            MAY_REPEAT: gl.constexpr = OUT.block_columns == WGMMA_M and LEFT == 0
            tma.store_wait(0 if MAY_REPEAT else STAGED - 1)
        tma_store(out, tma_coordinates(OUT, job.matrix * OUT.capacity + slot, job.row + TOP, LEFT), tile, values)
