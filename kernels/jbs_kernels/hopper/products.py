"""Products with one sparse matrix. `jbs_kernels.product` has the conventions.

Each warpgroup sums 64 x 256 entries. With blocks of 128 rows the two lie one above the other and share their
tile of B. With blocks of 64 they lie side by side and share their tile of A. A step is 64 deep.

The planner draws jobs and announces them, the streamer loads their steps, and the warpgroups know only
how many steps a job has and where its result goes. As in `feed`, the next job is drawn near the end of one.
Side by side, the slots fill shared memory, so a warpgroup's result leaves through its part of the job's last slot.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.access import clamp, line_range, panel_index, poisoned, slot_corner, table_of
from jbs_kernels.hopper import rings
from jbs_kernels.hopper.tensor_cores import HEIGHT, new_tiles, store, zeros
from jbs_kernels.walk import banded_tile, locate

WIDTH = gl.constexpr(256)
# How many steps before the end of a job the next is drawn.
LEAD = gl.constexpr(4)
# How many 64 x 64 tiles of its result a warpgroup can have on their way out, where the two share B.
STAGED = gl.constexpr(2)


class Job(NamedTuple):
    matrix: gl.tensor  # -1 when the work has run out
    row: gl.tensor
    first: gl.tensor  # the first column of a dense result, or the first slot of a group of blocks
    width: gl.tensor  # how many of the tile's columns are in use
    steps: gl.tensor


class Feed(NamedTuple):
    jobs: rings.Mailbox
    ring: rings.Ring
    a_tiles: gl.shared_memory_descriptor  # one or two for each slot
    b_tiles: gl.shared_memory_descriptor  # two or one


@gluon.jit
def hopper_walk_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr
) -> None:
    """A is sparse. `tables` holds its lines, any order in which to take its block rows, and the overflow flags."""
    _run(sources, tables, written, SPEC, TILES)


@gluon.jit
def hopper_sample_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr
) -> None:
    """The result is sparse. `tables` holds its coordinates, its groups' first and last slots, and overflow flags."""
    _run(sources, tables, written, SPEC, TILES)


@gluon.jit
def _run(sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr) -> None:
    tickets_ptr, out = written
    B_TILES: gl.constexpr = TILES.stages * TILES.columns // WIDTH
    B_SHAPE: gl.constexpr = [B_TILES, TILES.depth, WIDTH] if SPEC.b.transposed else [B_TILES, WIDTH, TILES.depth]
    a_tiles = new_tiles(TILES.stages * TILES.rows // HEIGHT, sources[0])
    b_tiles = gl.allocate_shared_memory(a_tiles.dtype, B_SHAPE, a_tiles.layout)
    feed = Feed(rings.new_mailbox(5, 3), rings.new_ring(TILES.stages, 2), a_tiles, b_tiles)
    staging = new_tiles(2 * STAGED, out) if TILES.rows > HEIGHT else b_tiles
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
        job = _walk_job(ticket, tables, SPEC, TILES) if SPEC.a.sparse else _sample_job(ticket, tables, SPEC, TILES)
        if job.width > 0:
            rings.post(feed.jobs, job)
            count += 1
            rings.claim(feed.jobs.ring, count)
        ticket = rings.next_ticket(tickets_ptr)
    rings.post(feed.jobs, (-1, 0, 0, 0, 0))


@gluon.jit
def _walk_job(ticket: gl.tensor, tables: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr) -> Job:
    A: gl.constexpr = SPEC.a
    matrix, line, column = banded_tile(ticket, SPEC.out, TILES)
    if len(tables[1]) > 0:
        line = gl.load(table_of(tables[1][0], A, matrix, A.grid_rows) + line)
    steps = 0
    for term in range(SPEC.summed):
        begin, end = line_range(tables[0], A, matrix * SPEC.summed + term, line * TILES.rows // A.block_rows)
        steps += gl.maximum(end - begin, 0) * (A.block_columns // TILES.depth)
    return Job(matrix, line * TILES.rows, column, gl.to_tensor(TILES.columns), steps)


@gluon.jit
def _sample_job(ticket: gl.tensor, tables: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr) -> Job:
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
        columns = _columns(job, tables, SPEC, TILES)
        for term in range(SPEC.summed):
            batch = job.matrix * SPEC.summed + term
            if SPEC.a.sparse:
                STEPS: gl.constexpr = SPEC.a.block_columns // TILES.depth
                begin, end = line_range(tables[0], SPEC.a, batch, job.row // SPEC.a.block_rows)
                k, slot = locate(tables[0], SPEC.a, batch, begin * STEPS, TILES)
                for step in range(begin * STEPS, end * STEPS):
                    now = k, slot
                    k, slot = locate(tables[0], SPEC.a, batch, step + 1, TILES)
                    _send(feed, sources, job, columns, batch, now[0], now[1], count, SPEC, TILES)
                    count += 1
                    rings.release(feed.jobs.ring, 0, finish - count == LEAD)
            else:
                for step in range(job.steps // SPEC.summed):
                    _send(feed, sources, job, columns, batch, step * TILES.depth, 0, count, SPEC, TILES)
                    count += 1
                    rings.release(feed.jobs.ring, 0, finish - count == LEAD)
        if job.steps == 0:  # It takes a step all the same, on whatever the slot holds.
            mbarrier.arrive(feed.ring.full.index(rings.claim(feed.ring, count)))
            count += 1
        jobs += 1
        job = Job(*rings.collect(feed.jobs, jobs))


@gluon.jit
def _columns(job: Job, tables: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr) -> gl.tuple:
    """The first column of each of the pieces in which B is loaded."""
    columns: gl.tuple = ()
    for piece in gl.static_range(TILES.columns // SPEC.piece):
        if SPEC.a.sparse:
            column = job.first + piece * SPEC.piece
        else:
            place = gl.minimum(job.first + piece, SPEC.out.capacity - 1)
            column = slot_corner(tables[0], SPEC.out, job.matrix * SPEC.summed, place)[1]
        columns = columns + (column,)
    return columns


@gluon.jit
def _corner(X: gl.constexpr, panel: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    if X.sparse:
        row, column = row % X.block_rows, column % X.block_columns
    return (panel, column, row) if X.transposed else (panel, row, column)


@gluon.jit
def _send(
    feed: Feed,
    sources: gl.tuple,
    job: Job,
    columns: gl.tuple,
    batch: gl.tensor,
    k: gl.tensor,
    a_slot: gl.tensor,
    count: gl.tensor,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    DOWN: gl.constexpr = TILES.rows // HEIGHT
    ACROSS: gl.constexpr = TILES.columns // WIDTH
    slot = rings.claim(feed.ring, count)
    barrier = feed.ring.full.index(slot)
    for piece in gl.static_range(len(columns) - 1 if SPEC.a.sparse else 0, len(columns)):
        is_last = SPEC.a.sparse or job.width == (piece + 1) * SPEC.piece
        mbarrier.expect(barrier, 2 * (TILES.rows + (piece + 1) * SPEC.piece) * TILES.depth, is_last)
    for part in gl.static_range(DOWN):
        corner = _corner(SPEC.a, panel_index(SPEC.a, batch, a_slot), job.row + part * HEIGHT, k)
        tma.async_load(sources[0], corner, barrier, feed.a_tiles.index(slot * DOWN + part))
    for piece in gl.static_range(len(columns)):
        tile = feed.b_tiles.index(slot * ACROSS + piece * SPEC.piece // WIDTH)
        tile = tile.slice(piece * SPEC.piece % WIDTH, SPEC.piece, 1 if SPEC.b.transposed else 0)
        corner = _corner(SPEC.b, panel_index(SPEC.b, batch, 0), columns[piece], k)
        tma.async_load(sources[1], corner, barrier, tile, SPEC.a.sparse or piece * SPEC.piece < job.width)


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
    job = _next_job(feed, jobs)
    while job.matrix >= 0:
        work = feed, tables, out, staging, job, count
        if TILES.halves:
            if job.width > LEFT + WIDTH // 2:
                _sum_job(work, WIDTH, GROUP, SPEC, TILES)
            else:
                _sum_job(work, WIDTH // 2, GROUP, SPEC, TILES)
        else:
            _sum_job(work, WIDTH, GROUP, SPEC, TILES)
        count += gl.maximum(job.steps, 1)
        jobs += 1
        job = _next_job(feed, jobs)
    tma.store_wait(0)


@gluon.jit
def _next_job(feed: Feed, jobs: gl.tensor) -> Job:
    job = Job(*rings.collect(feed.jobs, jobs))
    rings.release(feed.jobs.ring, 0)
    return job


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
        total = warpgroup_mma_wait(1, (_start(feed, step, total, step > count, GROUP, SPEC, TILES),))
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
    chunks = _squares(total)
    for index in gl.static_range(len(chunks)):
        if IS_WIDE:
            squares = staging.index(2 * last + GROUP)._reinterpret(out.dtype, [4, HEIGHT, HEIGHT], staging.layout)
            tile = squares.index(index)
        else:
            tile = staging.index(GROUP * STAGED + index % STAGED)
        _store(chunks[index], out, tile, job, TOP, GROUP * (TILES.columns - WIDTH) + index * HEIGHT, SPEC, TILES)


@gluon.jit
def _start(
    feed: Feed,
    count: gl.tensor,
    total: gl.tensor,
    adds: gl.tensor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> gl.tensor:
    COLUMNS: gl.constexpr = total.shape[1]
    slot = rings.receive(feed.ring, count)
    a = feed.a_tiles.index(slot if TILES.rows == HEIGHT else 2 * slot + GROUP)
    b = feed.b_tiles.index(2 * slot + GROUP if TILES.rows == HEIGHT else slot)
    a = a.permute((1, 0)) if SPEC.a.transposed else a
    b = b.slice(0, COLUMNS, 1) if SPEC.b.transposed else b.slice(0, COLUMNS, 0).permute((1, 0))
    return warpgroup_mma(a, b, total, use_acc=adds, is_async=True)


@gluon.jit
def _squares(total: gl.tensor) -> gl.tuple:
    """A sum cut into 64 x 64 tiles, each of which stays in the registers that it is in."""
    if total.shape[1] == HEIGHT:
        squares = (total,)
    else:
        left, right = total.reshape(HEIGHT, 2, total.shape[1] // 2).permute(0, 2, 1).split()
        squares = _squares(left) + _squares(right)
    return squares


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
        if OUT.sparse:
            slot = job.first + LEFT // OUT.block_columns
            corner = _corner(OUT, job.matrix * OUT.capacity + slot, job.row + TOP, LEFT)
        else:
            corner = _corner(OUT, job.matrix, job.row + TOP, job.first + LEFT)
        if TILES.rows > HEIGHT:
            # After a group with an odd number of squares, the next job starts on the tile that was written last.
            MAY_REPEAT: gl.constexpr = OUT.block_columns == HEIGHT and LEFT == 0
            tma.store_wait(0 if MAY_REPEAT else STAGED - 1)
        store(out, corner, tile, values.permute(1, 0) if OUT.transposed else values)
