"""The stored blocks of a product of dense matrices. A job is a group of blocks in one block row.

With blocks of 128 rows the warpgroups lie one above the other and share their tile of B. With blocks of 64 they lie
side by side and share their tile of A. Then the slots fill shared memory, so a warpgroup's result leaves through its
part of the job's last slot. A warpgroup whose part of a group is at most half full works at half the width.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from jbs_kernels.access import clamp, panel_index, poisoned, slot_corner, table_of
from jbs_kernels.hopper import rings
from jbs_kernels.hopper.products import STAGED, WIDTH, Feed, corner_of, new_feed, squares_of, start_step, take_job
from jbs_kernels.hopper.tensor_cores import HEIGHT, new_tiles, store, zeros

# How many steps before the end of a job the next is drawn.
LEAD = gl.constexpr(4)


class Job(NamedTuple):
    matrix: gl.tensor  # -1 when the work has run out
    row: gl.tensor
    first: gl.tensor  # the slot of the group's first block
    width: gl.tensor  # how many of the tile's columns are in use
    steps: gl.tensor


@gluon.jit
def hopper_sample_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr
) -> None:
    """`tables` holds the result's coordinates, its groups' first and last slots, and any overflow flags."""
    tickets_ptr, out = written
    feed = new_feed(sources, SPEC, TILES)
    staging = new_tiles(2 * STAGED, out) if TILES.rows > HEIGHT else feed.b_tiles
    gl.warp_specialize(
        [
            (_multiply, (feed, tables, out, staging, 0, SPEC, TILES)),
            (_multiply, (feed, tables, out, staging, 1, SPEC, TILES)),
            (_stream, (feed, sources, tables, SPEC, TILES)),
            (_plan, (feed, tables, tickets_ptr, SPEC, TILES)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )


@gluon.jit
def _plan(feed: Feed, tables: gl.tuple, tickets_ptr: gl.tensor, SPEC: gl.constexpr, TILES: gl.constexpr) -> None:
    ticket, count = gl.program_id(0), 0
    while ticket < SPEC.jobs:
        job = _job(ticket, tables, SPEC, TILES)
        if job.width > 0:
            rings.post(feed.jobs, job)
            count += 1
            rings.claim(feed.jobs.ring, count)
        ticket = rings.next_ticket(tickets_ptr)
    rings.post(feed.jobs, (-1, 0, 0, 0, 0))


@gluon.jit
def _job(ticket: gl.tensor, tables: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr) -> Job:
    OUT: gl.constexpr = SPEC.out
    DOWN: gl.constexpr = OUT.block_rows // TILES.rows
    matrix, group = ticket // (DOWN * SPEC.groups), ticket // DOWN % SPEC.groups
    first = gl.load(table_of(tables[1][0], OUT, matrix * SPEC.summed, SPEC.groups) + group)
    last = gl.load(table_of(tables[1][1], OUT, matrix * SPEC.summed, SPEC.groups) + group)
    members = clamp(gl.minimum(last, OUT.capacity - 1) + 1 - first, TILES.columns // OUT.block_columns)
    row, _, is_used = slot_corner(tables[0], OUT, matrix * SPEC.summed, clamp(first, OUT.capacity - 1))
    width = gl.where(first >= 0, members * OUT.block_columns, 0)
    steps = gl.where(is_used, SPEC.summed * ((SPEC.a.columns + TILES.depth - 1) // TILES.depth), 0)
    return Job(matrix, row + ticket % DOWN * TILES.rows, first, width, steps)


@gluon.jit
def _stream(feed: Feed, sources: gl.tuple, tables: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr) -> None:
    count, jobs = 0, 0
    job = Job(*rings.collect(feed.jobs, jobs))
    while job.matrix >= 0:
        finish = count + job.steps
        rings.release(feed.jobs.ring, 0, job.steps <= LEAD)
        columns: gl.tuple = ()
        for member in gl.static_range(TILES.columns // SPEC.out.block_columns):
            place = gl.minimum(job.first + member, SPEC.out.capacity - 1)
            columns = columns + (slot_corner(tables[0], SPEC.out, job.matrix * SPEC.summed, place)[1],)
        for term in range(SPEC.summed):
            for step in range(job.steps // SPEC.summed):
                batch = job.matrix * SPEC.summed + term
                _send(feed, sources, job, columns, batch, step * TILES.depth, count, SPEC, TILES)
                count += 1
                rings.release(feed.jobs.ring, 0, finish - count == LEAD)
        if job.steps == 0:  # It takes a step all the same, on whatever the slot holds.
            mbarrier.arrive(feed.ring.full.index(rings.claim(feed.ring, count)))
            count += 1
        jobs += 1
        job = Job(*rings.collect(feed.jobs, jobs))


@gluon.jit
def _send(
    feed: Feed,
    sources: gl.tuple,
    job: Job,
    columns: gl.tuple,
    batch: gl.tensor,
    k: gl.tensor,
    count: gl.tensor,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    """Loads one step. `columns` has the first column of each block of the group."""
    DOWN: gl.constexpr = TILES.rows // HEIGHT
    ACROSS: gl.constexpr = TILES.columns // WIDTH
    PIECE: gl.constexpr = SPEC.out.block_columns
    slot = rings.claim(feed.ring, count)
    barrier = feed.ring.full.index(slot)
    for pieces in gl.static_range(1, len(columns) + 1):
        mbarrier.expect(barrier, 2 * (TILES.rows + pieces * PIECE) * TILES.depth, job.width == pieces * PIECE)
    for part in gl.static_range(DOWN):
        corner = corner_of(SPEC.a, panel_index(SPEC.a, batch, 0), job.row + part * HEIGHT, k)
        tma.async_load(sources[0], corner, barrier, feed.a_tiles.index(slot * DOWN + part))
    for piece in gl.static_range(len(columns)):
        tile = feed.b_tiles.index(slot * ACROSS + piece * PIECE // WIDTH)
        tile = tile.slice(piece * PIECE % WIDTH, PIECE, 1 if SPEC.b.transposed else 0)
        corner = corner_of(SPEC.b, panel_index(SPEC.b, batch, 0), columns[piece], k)
        tma.async_load(sources[1], corner, barrier, tile, piece * PIECE < job.width)


@gluon.jit
def _multiply(
    feed: Feed,
    tables: gl.tuple,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    LEFT: gl.constexpr = GROUP * (TILES.columns - WIDTH)
    count, jobs = 0, 0
    job = Job(*take_job(feed, jobs))
    while job.matrix >= 0:
        work = feed, tables, out, staging, job, count
        if job.width > LEFT + WIDTH // 2:
            _sum_job(work, WIDTH, GROUP, SPEC, TILES)
        else:
            _sum_job(work, WIDTH // 2, GROUP, SPEC, TILES)
        count += gl.maximum(job.steps, 1)
        jobs += 1
        job = Job(*take_job(feed, jobs))
    tma.store_wait(0)


@gluon.jit
def _sum_job(
    work: gl.tuple, COLUMNS: gl.constexpr, GROUP: gl.constexpr, SPEC: gl.constexpr, TILES: gl.constexpr
) -> None:
    feed, tables, out, staging, job, count = work
    IS_WIDE: gl.constexpr = TILES.rows == HEIGHT
    TOP: gl.constexpr = GROUP * (TILES.rows - HEIGHT)
    total = zeros(COLUMNS)
    end = count + gl.maximum(job.steps, 1)
    last = rings.slot_of(feed.ring, end - 1)
    for step in range(count, end):
        pending = start_step(feed, rings.receive(feed.ring, step), total, step > count, GROUP, SPEC, TILES)
        total = warpgroup_mma_wait(1, (pending,))
        if IS_WIDE:
            if step == count:
                tma.store_wait(0)
        # A wide job's last slot is given back here, in the next job's first step.
        rings.release(feed.ring, rings.slot_of(feed.ring, step - 1), step > (0 if IS_WIDE else count))
    total = warpgroup_mma_wait(0, (total,))
    if not IS_WIDE:
        rings.release(feed.ring, last)
    total = gl.where(job.steps > 0, total, 0.0)
    if len(tables[2]) > 0:
        total = poisoned(total, tables[2][0], job.matrix)
    if IS_WIDE:
        gl.barrier()  # Every warp has read the last slot.
    chunks = squares_of(total)
    for index in gl.static_range(len(chunks)):
        if IS_WIDE:
            squares = staging.index(2 * last + GROUP)._reinterpret(out.dtype, [4, HEIGHT, HEIGHT], staging.layout)
            tile = squares.index(index)
        else:
            tile = staging.index(GROUP * STAGED + index % STAGED)
        _store(chunks[index], out, tile, job, TOP, GROUP * (TILES.columns - WIDTH) + index * HEIGHT, SPEC, TILES)


@gluon.jit
def _store(
    values: gl.tensor,
    out: tma.tensor_descriptor,
    tile: gl.shared_memory_descriptor,
    job: Job,
    TOP: gl.constexpr,
    LEFT: gl.constexpr,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    OUT: gl.constexpr = SPEC.out
    if job.width > LEFT:
        slot = job.first + LEFT // OUT.block_columns
        if TILES.rows > HEIGHT:
            # After a group with an odd number of squares, the next job starts on the tile that was written last.
            MAY_REPEAT: gl.constexpr = OUT.block_columns == HEIGHT and LEFT == 0
            tma.store_wait(0 if MAY_REPEAT else STAGED - 1)
        store(out, corner_of(OUT, job.matrix * OUT.capacity + slot, job.row + TOP, LEFT), tile, values)
