"""SpMM for Hopper: a warp-specialized persistent kernel that multiplies a block CSR matrix by a dense one.

A work tile consists of two row tiles of 64 rows, one for each consumer warpgroup. With blocks of 64 rows, each row tile
is a block row of its own, and the producer warp merges the two sorted block rows, so that a block column that both
store loads its tile of B only once. The programs of a cluster take the same rows and adjacent columns, and share their
tiles of A by TMA multicast.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.common.access import clamp, csr_column, csr_row_range, csr_slot, indices_of, panel_index
from jbs_kernels.common.epilogue import EpilogueInputs
from jbs_kernels.common.gemm import swizzled_tile
from jbs_kernels.hopper import cluster, dense_output, pipeline
from jbs_kernels.hopper.dense_output import LOOKAHEAD, WorkTile
from jbs_kernels.hopper.gemm import WGMMA_N, GemmStorage, new_storage, tma_coordinates
from jbs_kernels.hopper.stores import new_outputs
from jbs_kernels.hopper.wgmma import WGMMA_M


class Cursor(NamedTuple):
    """The producer warp's position in a block row, with the column and the slot of the block there."""

    position: gl.tensor
    end: gl.tensor
    column: gl.tensor  # one past the last block column once the block row is exhausted
    slot: gl.tensor


@gluon.jit
def hopper_spmm_kernel(
    descriptors: gl.tuple, metadata: gl.tuple, results: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Computes `A @ B.T` for a sparse A, a dense B and a dense result.

    `descriptors` are those of A and B, and `results` holds the work counter and the result's descriptor. `metadata[0]`
    is A's block CSR indices. The other three entries are each empty or hold one pointer: `metadata[1]` to the order in
    which to take the row tiles, `metadata[2]` to a bias for each row, and `metadata[3]` to the overflow flags.
    """
    work_counter_ptr, out = results
    storage, consumer_masks = new_storage(descriptors[0].dtype, SPEC, CONFIG), pipeline.new_scalars(CONFIG.num_stages)
    outputs = new_outputs((out,), (), EpilogueInputs((), metadata[2], ()), metadata[3])
    cluster.publish_barriers(CONFIG)
    gl.warp_specialize(
        [
            (dense_output.consumer_warpgroup, (storage, consumer_masks, outputs, 0, SPEC, CONFIG)),
            (dense_output.consumer_warpgroup, (storage, consumer_masks, outputs, 1, SPEC, CONFIG)),
            (_producer_warp, (storage, consumer_masks, descriptors, metadata[0], SPEC, CONFIG)),
            (_scheduler_warp, (storage, metadata, work_counter_ptr, SPEC, CONFIG)),
            (cluster.sync, (CONFIG,)),  # The idle warps of the third warpgroup must join the cluster barrier too.
        ],
        [4, 1, 1, 2],  # the warps of each partition after the first
        [232, 40, 40, 40],  # their registers for each thread
    )


@gluon.jit
def _scheduler_warp(
    storage: GemmStorage, metadata: gl.tuple, work_counter_ptr: gl.tensor, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Posts each work tile, and then a matrix of -1 to end the work."""
    cluster.sync(CONFIG)
    work_index, work_count = cluster.first_work_index(CONFIG), 0
    while work_index < SPEC.work_tiles:
        pipeline.post(storage.mailbox, _work_tile(work_index, metadata, SPEC, CONFIG))
        work_count += 1
        pipeline.producer_acquire(storage.mailbox.pipeline, work_count)
        work_index = cluster.next_work_index(work_counter_ptr, work_index, CONFIG)
    pipeline.post(storage.mailbox, (-1, 0, 0, 0, 0))


@gluon.jit
def _work_tile(work_index: gl.tensor, metadata: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> WorkTile:
    """Decodes a work index into its two row tiles, and counts the MMAs that their blocks need."""
    A: gl.constexpr = SPEC.a
    ROW_TILES: gl.constexpr = (A.rows + CONFIG.block_m - 1) // CONFIG.block_m * 2
    matrix, tile_m, column = swizzled_tile(work_index, SPEC.out, CONFIG)
    rows: gl.tuple = ()
    blocks = 0
    for warpgroup in gl.static_range(2):
        row_tile = 2 * tile_m + warpgroup
        if len(metadata[1]) > 0:
            row_tile = gl.load(indices_of(metadata[1][0], A, matrix, ROW_TILES) + row_tile)
        rows = rows + (row_tile * WGMMA_M,)
        for batch_offset in range(SPEC.summed):
            begin, end = _block_range(metadata[0], A, matrix * SPEC.summed + batch_offset, row_tile * WGMMA_M)
            blocks += end - begin
    num_mmas = blocks * (A.block_columns // CONFIG.block_k)
    return WorkTile(matrix, rows[0], rows[1], column + cluster.rank(CONFIG) * WGMMA_N, num_mmas)


@gluon.jit
def _block_range(csr: gl.tuple, A: gl.constexpr, batch: gl.tensor, row: gl.tensor) -> gl.tuple:
    """The positions in `csr` of the block row that holds `row`. The range is empty beyond the last block row."""
    block_row = row // A.block_rows
    begin, end = csr_row_range(csr, A, batch, clamp(block_row, A.grid_rows - 1))
    return begin, gl.where(block_row < A.grid_rows, gl.maximum(begin, end), begin)


@gluon.jit
def _cursor(csr: gl.tuple, A: gl.constexpr, batch: gl.tensor, position: gl.tensor, end: gl.tensor) -> Cursor:
    clamped = gl.minimum(position, A.capacity - 1)
    column = gl.where(position < end, csr_column(csr, A, batch, clamped), A.grid_columns)
    return Cursor(position, end, column, csr_slot(csr, A, batch, clamped))


@gluon.jit
def _producer_warp(
    storage: GemmStorage,
    consumer_masks: gl.shared_memory_descriptor,
    descriptors: gl.tuple,
    csr: gl.tuple,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Loads the blocks of each work tile in the order of their columns, with the tiles of B that they multiply."""
    A: gl.constexpr = SPEC.a
    IS_MERGED: gl.constexpr = A.block_rows == WGMMA_M
    cluster.sync(CONFIG)
    count, work_count = 0, 0
    work = WorkTile(*pipeline.collect(storage.mailbox, work_count))
    while work.matrix >= 0:
        mmas_left = work.num_mmas
        pipeline.consumer_release(storage.mailbox.pipeline, 0, mmas_left <= LOOKAHEAD)
        for batch_offset in range(SPEC.summed):
            batch = work.matrix * SPEC.summed + batch_offset
            upper = _cursor(csr, A, batch, *_block_range(csr, A, batch, work.upper_row))
            lower = _cursor(csr, A, batch, *_block_range(csr, A, batch, work.lower_row)) if IS_MERGED else upper
            while (upper.position < upper.end) | (lower.position < lower.end):
                column, slots = gl.minimum(upper.column, lower.column), (upper.slot, lower.slot)
                is_active = (upper.column == column, lower.column == column) if IS_MERGED else (True, True)
                upper = _cursor(csr, A, batch, upper.position + is_active[0], upper.end)
                lower = _cursor(csr, A, batch, lower.position + is_active[1], lower.end) if IS_MERGED else upper
                for step in range(A.block_columns // CONFIG.block_k):
                    k = column * A.block_columns + step * CONFIG.block_k
                    a_coords = (
                        tma_coordinates(A, panel_index(A, batch, slots[0]), work.upper_row, k),
                        tma_coordinates(A, panel_index(A, batch, slots[1]), work.lower_row, k),
                    )
                    b_coords = tma_coordinates(SPEC.b, panel_index(SPEC.b, batch, 0), work.column, k)
                    mmas_left = dense_output.load_stage(
                        storage,
                        consumer_masks,
                        descriptors,
                        (a_coords, (b_coords,), is_active),
                        count,
                        mmas_left,
                        SPEC,
                        CONFIG,
                    )
                    count += 1
        work_count += 1
        work = WorkTile(*pipeline.collect(storage.mailbox, work_count))
    cluster.producer_tail(storage.stages, count, CONFIG)
