"""Products of a sparse matrix and a dense one. A job is two strips of 64 rows, one for each warpgroup.

With blocks of 64 rows, each strip is a block row of its own. The streamer merges the two, so that a column that both
store loads its tile of B once. The programs of a cluster take the same strips side by side, and share their tiles of A.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.access import clamp, line_column, line_range, line_slot, panel_index, table_of
from jbs_kernels.hopper import cluster, rings, strips
from jbs_kernels.hopper.products import STAGED, WIDTH, Feed, corner_of, new_feed
from jbs_kernels.hopper.strips import LEAD, Job
from jbs_kernels.hopper.tensor_cores import HEIGHT, new_tiles
from jbs_kernels.walk import banded_tile


class Cursor(NamedTuple):
    """The next block of a block row."""

    place: gl.tensor
    end: gl.tensor
    column: gl.tensor  # beyond the last one at the end
    slot: gl.tensor


@gluon.jit
def hopper_walk_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr
) -> None:
    """`tables` holds A's lines, any order in which to take its strips, any rows' biases, and any overflow flags."""
    tickets_ptr, out = written
    feed, staging = new_feed(sources, SPEC, TILES), new_tiles(2 * STAGED, out)
    takers = rings.new_notes(TILES.stages)
    cluster.publish_barriers(TILES)
    gl.warp_specialize(
        [
            (strips.multiply, (feed, takers, tables[2], tables[3], out, staging, 0, SPEC, TILES)),
            (strips.multiply, (feed, takers, tables[2], tables[3], out, staging, 1, SPEC, TILES)),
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
                    a_corners = (
                        corner_of(A, panel_index(A, batch, slots[0]), job.upper, k),
                        corner_of(A, panel_index(A, batch, slots[1]), job.lower, k),
                    )
                    b_corner = corner_of(SPEC.b, panel_index(SPEC.b, batch, 0), job.column, k)
                    left = strips.send(feed, takers, sources, (a_corners, b_corner, takes), count, left, SPEC, TILES)
                    count += 1
        jobs += 1
        job = Job(*rings.collect(feed.jobs, jobs))
    cluster.drain(feed.ring, count, TILES)
