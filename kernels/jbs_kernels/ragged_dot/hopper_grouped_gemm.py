"""`jbs_kernels.ragged` for Hopper. A job is a tile of two strips. The programs of a cluster lie side by side.

TMA stops at the end of a group through `clipped` matrices: the result of the product, and both operands of the sums.
Their rows are numbered through the whole batch. A job is a `strips.Job`, then its batch number and its group.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.common.access import panel_index
from jbs_kernels.hopper import cluster, dense_output, pipeline
from jbs_kernels.hopper.dense_output import LEAD
from jbs_kernels.hopper.gemm import STAGED, WGMMA_N, GemmStorage, new_storage, tma_coordinates
from jbs_kernels.hopper.wgmma import WGMMA_M, new_tiles
from jbs_kernels.ragged_dot.grouped_gemm import rows_of, tile_of_rows, tile_of_sums


@gluon.jit
def hopper_ragged_dot_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    _run(sources, tables, written, SPEC, CONFIG)


@gluon.jit
def hopper_ragged_dot_dw_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    _run(sources, tables, written, SPEC, CONFIG)


@gluon.jit
def _run(sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> None:
    tickets_ptr, out = written
    storage, staging = new_storage(sources, SPEC, CONFIG, 7), new_tiles(2 * STAGED, out)
    takers = pipeline.new_scalars(CONFIG.num_stages)
    cluster.publish_barriers(CONFIG)
    gl.warp_specialize(
        [
            (dense_output.consumer_warpgroup, (storage, takers, (), (), out, staging, 0, SPEC, CONFIG)),
            (dense_output.consumer_warpgroup, (storage, takers, (), (), out, staging, 1, SPEC, CONFIG)),
            (_producer_warp, (storage, takers, sources, tables, SPEC, CONFIG)),
            (_scheduler_warp, (storage, tables, tickets_ptr, SPEC, CONFIG)),
            (cluster.sync, (CONFIG,)),  # the warps that fill up the third warpgroup
        ],
        [4, 1, 1, 2],
        [232, 40, 40, 40],
    )


@gluon.jit
def _scheduler_warp(
    storage: GemmStorage, tables: gl.tuple, tickets_ptr: gl.tensor, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    cluster.sync(CONFIG)
    ticket, jobs = cluster.first_work_index(CONFIG), 0
    while ticket < SPEC.work_tiles:
        job = (
            _job_of_rows(ticket, tables, SPEC, CONFIG)
            if SPEC.out.clipped
            else _job_of_sums(ticket, tables, SPEC, CONFIG)
        )
        if job[0] >= 0:
            pipeline.post(storage.work, job)
            jobs += 1
            pipeline.producer_acquire(storage.work.pipeline, jobs)
        ticket = cluster.next_work_index(tickets_ptr, ticket, CONFIG)
    pipeline.post(storage.work, (-1, 0, 0, 0, 0, 0, 0))


@gluon.jit
def _job_of_rows(ticket: gl.tensor, tables: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The lower strip is left out if the group ends above it."""
    STEPS: gl.constexpr = (SPEC.a.columns + CONFIG.block_k - 1) // CONFIG.block_k
    batch, group, row, column, end = tile_of_rows(ticket, tables, SPEC, CONFIG)
    work = gl.where(group < SPEC.groups, gl.where(row + WGMMA_M < end, 2 * STEPS, STEPS), 0)
    base, column = batch * SPEC.out.rows, column + cluster.rank(CONFIG) * WGMMA_N
    return gl.where(row < end, base + end, -1), base + row, base + row + WGMMA_M, column, work, batch, group


@gluon.jit
def _job_of_sums(ticket: gl.tensor, tables: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    matrix, group, row, column = tile_of_sums(ticket, tables, SPEC, CONFIG)
    steps = 0
    for term in range(SPEC.summed):
        begin, end = rows_of(tables, matrix * SPEC.summed + term, group, SPEC.groups + 1, SPEC)
        steps += (end - begin + CONFIG.block_k - 1) // CONFIG.block_k
    column += cluster.rank(CONFIG) * WGMMA_N
    return matrix * SPEC.groups + group, row, row + WGMMA_M, column, 2 * steps, matrix * SPEC.summed, group


@gluon.jit
def _producer_warp(
    storage: GemmStorage,
    takers: gl.shared_memory_descriptor,
    sources: gl.tuple,
    tables: gl.tuple,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    cluster.sync(CONFIG)
    count, jobs = 0, 0
    notes = pipeline.collect(storage.work, jobs)
    while notes[0] >= 0:
        job, left = dense_output.WorkTile(*notes[:5]), notes[4]
        pipeline.consumer_release(storage.work.pipeline, 0, left <= LEAD)
        for term in range(SPEC.summed):
            batch, group = notes[5] + term, notes[6]
            a_panel, b_panel = panel_index(SPEC.a, batch, 0), panel_index(SPEC.b, batch, 0)
            if SPEC.out.clipped:
                begin, end = 0, gl.where(job.work > 0, SPEC.a.columns, 0)
            else:
                begin, end = rows_of(tables, batch, group, SPEC.groups + 1, SPEC)
            for k in range(begin, end, CONFIG.block_k):
                if SPEC.out.clipped:
                    row, takes = job.upper - batch * SPEC.out.rows, (True, job.lower < job.matrix)
                    a_corners = (
                        tma_coordinates(SPEC.a, a_panel, row, k),
                        tma_coordinates(SPEC.a, a_panel, row + WGMMA_M, k),
                    )
                    b_corner = tma_coordinates(SPEC.b, b_panel * SPEC.groups + group, job.column, k)
                else:
                    a_base, b_base, takes = a_panel * SPEC.a.columns, b_panel * SPEC.b.columns, (True, True)
                    a_corners = (
                        tma_coordinates(SPEC.a, a_base + end, job.upper, a_base + k),
                        tma_coordinates(SPEC.a, a_base + end, job.lower, a_base + k),
                    )
                    b_corner = tma_coordinates(SPEC.b, b_base + end, job.column, b_base + k)
                left = dense_output.load_stage(
                    storage, takers, sources, (a_corners, b_corner, takes), count, left, SPEC, CONFIG
                )
                count += 1
        jobs += 1
        notes = pipeline.collect(storage.work, jobs)
    cluster.producer_tail(storage.stages, count, CONFIG)
