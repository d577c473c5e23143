"""Products of a sparse matrix and a dense one. A job is two strips of 64 rows, one for each warpgroup.

With blocks of 64 rows, each strip is a block row of its own. The streamer merges the two, so that a column that both
store loads its tile of B once. The programs of a cluster take the same strips side by side, and share their tiles of A.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.common.access import clamp, csr_column, csr_row_range, csr_slot, indices_of, panel_index
from jbs_kernels.common.gemm import swizzled_tile
from jbs_kernels.hopper import cluster, dense_output, pipeline
from jbs_kernels.hopper.dense_output import LEAD, WorkTile
from jbs_kernels.hopper.gemm import STAGED, WGMMA_N, GemmStorage, new_storage, tma_coordinates
from jbs_kernels.hopper.wgmma import WGMMA_M, new_tiles


class Cursor(NamedTuple):
    """The next block of a block row."""

    place: gl.tensor
    end: gl.tensor
    column: gl.tensor  # beyond the last one at the end
    slot: gl.tensor


@gluon.jit
def hopper_spmm_kernel(
    sources: gl.tuple, tables: gl.tuple, written: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """`tables` holds A's lines, any order in which to take its strips, any rows' biases, and any overflow flags."""
    tickets_ptr, out = written
    storage, staging = new_storage(sources, SPEC, CONFIG), new_tiles(2 * STAGED, out)
    takers = pipeline.new_scalars(CONFIG.num_stages)
    cluster.publish_barriers(CONFIG)
    gl.warp_specialize(
        [
            (dense_output.consumer_warpgroup, (storage, takers, tables[2], tables[3], out, staging, 0, SPEC, CONFIG)),
            (dense_output.consumer_warpgroup, (storage, takers, tables[2], tables[3], out, staging, 1, SPEC, CONFIG)),
            (_producer_warp, (storage, takers, sources, tables[0], SPEC, CONFIG)),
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
        pipeline.post(storage.work, _job(ticket, tables, SPEC, CONFIG))
        jobs += 1
        pipeline.producer_acquire(storage.work.pipeline, jobs)
        ticket = cluster.next_work_index(tickets_ptr, ticket, CONFIG)
    pipeline.post(storage.work, (-1, 0, 0, 0, 0))


@gluon.jit
def _job(ticket: gl.tensor, tables: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> WorkTile:
    A: gl.constexpr = SPEC.a
    STRIPS: gl.constexpr = (A.rows + CONFIG.block_m - 1) // CONFIG.block_m * 2
    matrix, turn, column = swizzled_tile(ticket, SPEC.out, CONFIG)
    rows: gl.tuple = ()
    blocks = 0
    for group in gl.static_range(2):
        strip = 2 * turn + group
        if len(tables[1]) > 0:
            strip = gl.load(indices_of(tables[1][0], A, matrix, STRIPS) + strip)
        rows = rows + (strip * WGMMA_M,)
        for term in range(SPEC.summed):
            begin, end = _range(tables[0], A, matrix * SPEC.summed + term, strip * WGMMA_M)
            blocks += end - begin
    work = blocks * (A.block_columns // CONFIG.block_k)
    return WorkTile(matrix, rows[0], rows[1], column + cluster.rank(CONFIG) * WGMMA_N, work)


@gluon.jit
def _range(csr: gl.tuple, A: gl.constexpr, batch: gl.tensor, row: gl.tensor) -> gl.tuple:
    """Where a strip's blocks lie in `csr`. One beyond the last block row has none."""
    line = row // A.block_rows
    begin, end = csr_row_range(csr, A, batch, clamp(line, A.grid_rows - 1))
    return begin, gl.where(line < A.grid_rows, gl.maximum(begin, end), begin)


@gluon.jit
def _cursor(csr: gl.tuple, A: gl.constexpr, batch: gl.tensor, place: gl.tensor, end: gl.tensor) -> Cursor:
    safe = gl.minimum(place, A.capacity - 1)
    column = gl.where(place < end, csr_column(csr, A, batch, safe), A.grid_columns)
    return Cursor(place, end, column, csr_slot(csr, A, batch, safe))


@gluon.jit
def _producer_warp(
    storage: GemmStorage,
    takers: gl.shared_memory_descriptor,
    sources: gl.tuple,
    csr: gl.tuple,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    A: gl.constexpr = SPEC.a
    IS_MERGED: gl.constexpr = A.block_rows == WGMMA_M
    cluster.sync(CONFIG)
    count, jobs = 0, 0
    job = WorkTile(*pipeline.collect(storage.work, jobs))
    while job.matrix >= 0:
        left = job.work
        pipeline.consumer_release(storage.work.pipeline, 0, left <= LEAD)
        for term in range(SPEC.summed):
            batch = job.matrix * SPEC.summed + term
            upper = _cursor(csr, A, batch, *_range(csr, A, batch, job.upper))
            lower = _cursor(csr, A, batch, *_range(csr, A, batch, job.lower)) if IS_MERGED else upper
            while (upper.place < upper.end) | (lower.place < lower.end):
                column, slots = gl.minimum(upper.column, lower.column), (upper.slot, lower.slot)
                takes = (upper.column == column, lower.column == column) if IS_MERGED else (True, True)
                upper = _cursor(csr, A, batch, upper.place + takes[0], upper.end)
                lower = _cursor(csr, A, batch, lower.place + takes[1], lower.end) if IS_MERGED else upper
                for step in range(A.block_columns // CONFIG.block_k):
                    k = column * A.block_columns + step * CONFIG.block_k
                    a_corners = (
                        tma_coordinates(A, panel_index(A, batch, slots[0]), job.upper, k),
                        tma_coordinates(A, panel_index(A, batch, slots[1]), job.lower, k),
                    )
                    b_corner = tma_coordinates(SPEC.b, panel_index(SPEC.b, batch, 0), job.column, k)
                    left = dense_output.load_stage(
                        storage, takers, sources, (a_corners, b_corner, takes), count, left, SPEC, CONFIG
                    )
                    count += 1
        jobs += 1
        job = WorkTile(*pipeline.collect(storage.work, jobs))
    cluster.producer_tail(storage.stages, count, CONFIG)
