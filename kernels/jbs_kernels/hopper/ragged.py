"""`jbs_kernels.ragged` for Hopper. A job is a tile of two strips. The programs of a cluster lie side by side.

TMA stops at the end of a group through `clipped` matrices: the result of the product, and both operands of the sums.
Their rows are numbered through the whole batch. A job is a `strips.Job`, then its batch number and its group.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.access import panel_index
from jbs_kernels.hopper import cluster, rings, strips
from jbs_kernels.hopper.products import STAGED, WIDTH, Feed, corner_of, new_feed
from jbs_kernels.hopper.strips import LEAD
from jbs_kernels.hopper.tensor_cores import HEIGHT, new_tiles
from jbs_kernels.ragged import rows_of, tile_of_rows, tile_of_sums


@gluon.jit
def hopper_ragged_product_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr
) -> None:
    _run(sources, tables, written, SPEC, TILES)


@gluon.jit
def hopper_ragged_sums_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr
) -> None:
    _run(sources, tables, written, SPEC, TILES)


@gluon.jit
def _run(sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr) -> None:
    tickets_ptr, out = written
    feed, staging = new_feed(sources, SPEC, TILES, 7), new_tiles(2 * STAGED, out)
    takers = rings.new_notes(TILES.stages)
    cluster.publish_barriers(TILES)
    gl.warp_specialize(
        [
            (strips.multiply, (feed, takers, (), (), out, staging, 0, SPEC, TILES)),
            (strips.multiply, (feed, takers, (), (), out, staging, 1, SPEC, TILES)),
            (_stream, (feed, takers, sources, tables, SPEC, TILES)),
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
        job = (
            _job_of_rows(ticket, tables, SPEC, TILES) if SPEC.out.clipped else _job_of_sums(ticket, tables, SPEC, TILES)
        )
        if job[0] >= 0:
            rings.post(feed.jobs, job)
            jobs += 1
            rings.claim(feed.jobs.ring, jobs)
        ticket = cluster.next_ticket(tickets_ptr, ticket, TILES)
    rings.post(feed.jobs, (-1, 0, 0, 0, 0, 0, 0))


@gluon.jit
def _job_of_rows(ticket: gl.tensor, tables: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr) -> gl.tuple:
    """The lower strip is left out if the group ends above it."""
    STEPS: gl.constexpr = (SPEC.a.columns + TILES.depth - 1) // TILES.depth
    batch, group, row, column, end = tile_of_rows(ticket, tables, SPEC, TILES)
    work = gl.where(group < SPEC.groups, gl.where(row + HEIGHT < end, 2 * STEPS, STEPS), 0)
    base, column = batch * SPEC.out.rows, column + cluster.rank(TILES) * WIDTH
    return gl.where(row < end, base + end, -1), base + row, base + row + HEIGHT, column, work, batch, group


@gluon.jit
def _job_of_sums(ticket: gl.tensor, tables: gl.tuple, SPEC: gl.constexpr, TILES: gl.constexpr) -> gl.tuple:
    matrix, group, row, column = tile_of_sums(ticket, tables, SPEC, TILES)
    steps = 0
    for term in range(SPEC.summed):
        begin, end = rows_of(tables, matrix * SPEC.summed + term, group, SPEC.groups + 1, SPEC)
        steps += (end - begin + TILES.depth - 1) // TILES.depth
    column += cluster.rank(TILES) * WIDTH
    return matrix * SPEC.groups + group, row, row + HEIGHT, column, 2 * steps, matrix * SPEC.summed, group


@gluon.jit
def _stream(
    feed: Feed,
    takers: gl.shared_memory_descriptor,
    sources: gl.tuple,
    tables: gl.tuple,
    SPEC: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    cluster.meet(TILES)
    count, jobs = 0, 0
    notes = rings.collect(feed.jobs, jobs)
    while notes[0] >= 0:
        job, left = strips.Job(*notes[:5]), notes[4]
        rings.release(feed.jobs.ring, 0, left <= LEAD)
        for term in range(SPEC.summed):
            batch, group = notes[5] + term, notes[6]
            a_panel, b_panel = panel_index(SPEC.a, batch, 0), panel_index(SPEC.b, batch, 0)
            if SPEC.out.clipped:
                begin, end = 0, gl.where(job.work > 0, SPEC.a.columns, 0)
            else:
                begin, end = rows_of(tables, batch, group, SPEC.groups + 1, SPEC)
            for k in range(begin, end, TILES.depth):
                if SPEC.out.clipped:
                    row, takes = job.upper - batch * SPEC.out.rows, (True, job.lower < job.matrix)
                    a_corners = corner_of(SPEC.a, a_panel, row, k), corner_of(SPEC.a, a_panel, row + HEIGHT, k)
                    b_corner = corner_of(SPEC.b, b_panel * SPEC.groups + group, job.column, k)
                else:
                    a_base, b_base, takes = a_panel * SPEC.a.columns, b_panel * SPEC.b.columns, (True, True)
                    a_corners = (
                        corner_of(SPEC.a, a_base + end, job.upper, a_base + k),
                        corner_of(SPEC.a, a_base + end, job.lower, a_base + k),
                    )
                    b_corner = corner_of(SPEC.b, b_base + end, job.column, b_base + k)
                left = strips.send(feed, takers, sources, (a_corners, b_corner, takes), count, left, SPEC, TILES)
                count += 1
        jobs += 1
        notes = rings.collect(feed.jobs, jobs)
    cluster.drain(feed.ring, count, TILES)
