"""Products of a sparse matrix and a dense one. A job is two strips of 64 rows, one for each warpgroup.

With blocks of 64 rows, each strip is a block row of its own. The streamer merges the two, so that a column that both
store loads its tile of B once. The programs of a cluster take the same strips side by side, and share their tiles of A.

Jobs are short, so a result does not hold up the tensor cores: it is rounded into half its registers, and leaves a
square at a time during the first steps of the next job.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from jbs_kernels.access import clamp, line_column, line_range, line_slot, panel_index, table_of
from jbs_kernels.hopper import cluster, rings
from jbs_kernels.hopper.products import STAGED, WIDTH, Feed, corner_of, new_feed, squares_of, start_step, take_job
from jbs_kernels.hopper.tensor_cores import HEIGHT, halves_of, new_tiles, rounded_pairs, store, zeros
from jbs_kernels.walk import banded_tile

# How much of a job's work is left to load when the next is drawn.
LEAD = gl.constexpr(8)
SQUARES = gl.constexpr(WIDTH // HEIGHT)
# Two NaNs, in either 16-bit type.
NANS = gl.constexpr(0x7FFF7FFF)


class Job(NamedTuple):
    matrix: gl.tensor  # -1 when the work has run out
    upper: gl.tensor  # the first row of a strip
    lower: gl.tensor
    column: gl.tensor
    work: gl.tensor  # the steps of both warpgroups together


class Cursor(NamedTuple):
    """The next block of a block row."""

    place: gl.tensor
    end: gl.tensor
    column: gl.tensor  # beyond the last one at the end
    slot: gl.tensor


class Result(NamedTuple):
    """What a warpgroup has yet to store."""

    squares: gl.tuple  # as pairs of entries, with the next one first
    sent: gl.tensor
    matrix: gl.tensor
    row: gl.tensor
    column: gl.tensor
    fill: gl.tensor  # unless negative, the pair to store in place of each


@gluon.jit
def hopper_walk_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr
) -> None:
    """`tables` holds A's lines, any order in which to take its strips, and any overflow flags."""
    tickets_ptr, out = written
    feed, staging = new_feed(sources, SPEC, TILES), new_tiles(2 * STAGED, out)
    takers = rings.new_notes(TILES.stages)  # a bit for each warpgroup that a slot is for
    cluster.publish_barriers(TILES)
    gl.warp_specialize(
        [
            (_multiply, (feed, takers, tables[2], out, staging, 0, SPEC, TILES)),
            (_multiply, (feed, takers, tables[2], out, staging, 1, SPEC, TILES)),
            (_stream, (feed, takers, sources, tables[0], SPEC, TILES)),
            (_plan, (feed, tables, tickets_ptr, SPEC, TILES)),
            (cluster.meet, (TILES,)),  # the warps that fill up the third warpgroup
        ],
        [4, 1, 1, 2],
        [232, 40, 40, 40],
    )


@gluon.jit
def _plan(feed: Feed, tables: gl.tuple, tickets_ptr: gl.tensor, SPEC: gl.constexpr, TILES: gl.constexpr) -> None:
    cluster.meet(TILES)
    ticket, jobs = cluster.first_ticket(TILES), 0
    while ticket < SPEC.jobs:
        rings.post(feed.jobs, _job(ticket, tables, SPEC, TILES))
        jobs += 1
        rings.claim(feed.jobs.ring, jobs)
        ticket = cluster.next_ticket(tickets_ptr, ticket, TILES)
    rings.post(feed.jobs, (-1, 0, 0, 0, 0))


@gluon.jit
def _job(ticket: gl.tensor, tables: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr) -> Job:
    A: gl.constexpr = SPEC.a
    STRIPS: gl.constexpr = (A.rows + TILES.rows - 1) // TILES.rows * 2
    matrix, turn, column = banded_tile(ticket, SPEC.out, TILES)
    rows: gl.tuple = ()
    blocks = 0
    for group in gl.static_range(2):
        strip = 2 * turn + group
        if len(tables[1]) > 0:
            strip = gl.load(table_of(tables[1][0], A, matrix, STRIPS) + strip)
        rows = rows + (strip * HEIGHT,)
        for term in range(SPEC.summed):
            begin, end = _range(tables[0], A, matrix * SPEC.summed + term, strip * HEIGHT)
            blocks += end - begin
    work = blocks * (A.block_columns // TILES.depth)
    return Job(matrix, rows[0], rows[1], column + cluster.rank(TILES) * WIDTH, work)


@gluon.jit
def _range(lines: gl.tuple, A: gl.constexpr, batch: gl.tensor, row: gl.tensor) -> gl.tuple:
    """Where a strip's blocks lie in `lines`. One beyond the last block row has none."""
    line = row // A.block_rows
    begin, end = line_range(lines, A, batch, clamp(line, A.grid_rows - 1))
    return begin, gl.where(line < A.grid_rows, gl.maximum(begin, end), begin)


@gluon.jit
def _cursor(lines: gl.tuple, A: gl.constexpr, batch: gl.tensor, place: gl.tensor, end: gl.tensor) -> Cursor:
    safe = gl.minimum(place, A.capacity - 1)
    column = gl.where(place < end, line_column(lines, A, batch, safe), A.grid_columns)
    return Cursor(place, end, column, line_slot(lines, A, batch, safe))


@gluon.jit
def _stream(
    feed: Feed,
    takers: gl.shared_memory_descriptor,
    sources: gl.tuple,
    lines: gl.tuple,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    A: gl.constexpr = SPEC.a
    IS_MERGED: gl.constexpr = A.block_rows == HEIGHT
    cluster.meet(TILES)
    count, jobs = 0, 0
    job = Job(*rings.collect(feed.jobs, jobs))
    while job.matrix >= 0:
        left = job.work
        rings.release(feed.jobs.ring, 0, left <= LEAD)
        for term in range(SPEC.summed):
            batch = job.matrix * SPEC.summed + term
            upper = _cursor(lines, A, batch, *_range(lines, A, batch, job.upper))
            lower = _cursor(lines, A, batch, *_range(lines, A, batch, job.lower)) if IS_MERGED else upper
            while (upper.place < upper.end) | (lower.place < lower.end):
                column, slots = gl.minimum(upper.column, lower.column), (upper.slot, lower.slot)
                takes = (upper.column == column, lower.column == column) if IS_MERGED else (True, True)
                upper = _cursor(lines, A, batch, upper.place + takes[0], upper.end)
                lower = _cursor(lines, A, batch, lower.place + takes[1], lower.end) if IS_MERGED else upper
                for step in range(A.block_columns // TILES.depth):
                    k = column * A.block_columns + step * TILES.depth
                    _send(feed, takers, sources, job, (batch, k, slots, takes), count, SPEC, TILES)
                    before = left
                    count, left = count + 1, left - takes[0] - takes[1]
                    rings.release(feed.jobs.ring, 0, (before > LEAD) & (left <= LEAD))
        jobs += 1
        job = Job(*rings.collect(feed.jobs, jobs))
    cluster.drain(feed.ring, count, TILES)


@gluon.jit
def _send(
    feed: Feed,
    takers: gl.shared_memory_descriptor,
    sources: gl.tuple,
    job: Job,
    step: gl.tuple,
    count: gl.tensor,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    batch, k, slots, takes = step
    slot = rings.claim(feed.ring, count)
    barrier, is_shared = feed.ring.full.index(slot), gl.to_tensor(takes[0] & takes[1])
    if SPEC.a.block_rows == HEIGHT:
        rings.write(takers, slot, takes[0] + 2 * takes[1].to(gl.int32))
    mbarrier.expect(barrier, 2 * (WIDTH + 2 * HEIGHT) * TILES.depth, is_shared)
    mbarrier.expect(barrier, 2 * (WIDTH + HEIGHT) * TILES.depth, ~is_shared)
    for group in gl.static_range(2):
        corner = corner_of(SPEC.a, panel_index(SPEC.a, batch, slots[group]), job.lower if group else job.upper, k)
        tile = feed.a_tiles.index(2 * slot + group)
        cluster.load_for_all(sources[0], corner, barrier, tile, count + group, takes[group], TILES)
    corner = corner_of(SPEC.b, panel_index(SPEC.b, batch, 0), job.column, k)
    tma.async_load(sources[1], corner, barrier, feed.b_tiles.index(slot))


@gluon.jit
def _multiply(
    feed: Feed,
    takers: gl.shared_memory_descriptor,
    flags: gl.tuple,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    cluster.meet(TILES)
    total, count, jobs, nothing = zeros(WIDTH), 0, 0, gl.to_tensor(0)
    result = Result(_rounded(total, out), nothing + SQUARES, nothing, nothing, nothing, nothing)
    while result.matrix >= 0:  # The notice of the end is a job of no steps, in which the last result leaves.
        job = Job(*take_job(feed, jobs))
        left, has_sum = job.work, False
        while left > 0:
            slot = rings.receive(feed.ring, count)
            bits = rings.read(takers, slot) if SPEC.a.block_rows == HEIGHT else 3
            if (bits >> GROUP) & 1:
                pending = start_step(feed, slot, total, has_sum, GROUP, SPEC, TILES)
                if result.sent < SQUARES:
                    result = _store_square(result, out, staging, GROUP, SPEC, TILES)
                total, has_sum = warpgroup_mma_wait(0, (pending,)), True
            cluster.release(feed.ring, slot, TILES)
            count, left = count + 1, left - (bits & 1) - (bits >> 1)
        while result.sent < SQUARES:
            result = _store_square(result, out, staging, GROUP, SPEC, TILES)
        fill = gl.where(has_sum, -1, 0)
        if len(flags) > 0:
            fill = gl.where(gl.load(flags[0] + gl.maximum(job.matrix, 0)) != 0, NANS, fill)
        result = Result(_rounded(total, out), nothing, job.matrix, job.lower if GROUP else job.upper, job.column, fill)
        jobs += 1
    tma.store_wait(0)


@gluon.jit
def _rounded(total: gl.tensor, out: tma.tensor_descriptor) -> gl.tuple:
    squares = squares_of(total)
    pairs: gl.tuple = ()
    for index in gl.static_range(SQUARES):
        pairs = pairs + (rounded_pairs(squares[index], out.dtype),)
    return pairs


@gluon.jit
def _store_square(
    result: Result,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> Result:
    squares, sent, matrix, row, column, fill = result
    values = halves_of(gl.where(fill < 0, squares[0], fill.to(gl.uint32)), out.dtype)
    tile = staging.index(GROUP * STAGED + sent % STAGED)
    tma.store_wait(STAGED - 1)
    corner = corner_of(SPEC.out, matrix, row, column + sent * HEIGHT)
    # L2 is needed for the operands.
    store(out, corner, tile, values.permute(1, 0) if SPEC.out.transposed else values, EVICT_FIRST=True)
    return Result(squares[1:] + squares[3:], sent + 1, matrix, row, column, fill)
