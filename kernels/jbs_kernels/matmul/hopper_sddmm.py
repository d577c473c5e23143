"""SDDMM for Hopper: a warp-specialized persistent kernel that computes the stored blocks of a dense product.

A work tile covers a group of blocks from one block row, placed side by side. With blocks of 128 rows or more the tile
is 128 x 256, and the two consumer warpgroups split it along M and share B. With blocks of 64 rows the tile is wide,
64 x 512, and they split it along N and share A. A wide tile's pipeline fills shared memory, so each warpgroup's
epilogue reuses its own tile of B in the work tile's last stage.

A warpgroup whose part of the group is at most half full uses a wgmma of half the width.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from jbs_kernels.common.access import block_origin, clamp, indices_of, nan_if_overflowed, panel_index
from jbs_kernels.hopper import pipeline
from jbs_kernels.hopper.gemm import (
    EPILOGUE_STAGES,
    WGMMA_N,
    GemmStorage,
    issue_wgmma,
    new_storage,
    subtiles_of,
    take_work,
    tma_coordinates,
)
from jbs_kernels.hopper.wgmma import WGMMA_M, new_accumulator, new_tiles, tma_store

# The scheduler warp may fetch the next work tile once at most this many steps of the current one are left to load.
LOOKAHEAD = gl.constexpr(4)


class WorkTile(NamedTuple):
    """What the scheduler warp posts to the producer warp and the consumer warpgroups."""

    matrix: gl.tensor  # -1 when the work has run out
    row: gl.tensor
    first_slot: gl.tensor  # the slot of the group's first block
    width: gl.tensor  # how many of the tile's columns are in use
    steps: gl.tensor  # along K, over all the summed batch indices


@gluon.jit
def hopper_sddmm_kernel(
    descriptors: gl.tuple, metadata: gl.tuple, outputs: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Computes the stored blocks of `A @ B.T`, where A and B are dense.

    `descriptors` are those of A and B, and `outputs` holds the work counter and the result's descriptor. `metadata[0]`
    is the result's `(block rows, block columns)`, `metadata[1]` is the groups' `(first slots, last slots)`, and
    `metadata[2]` is empty or holds the overflow flags.
    """
    work_counter_ptr, out = outputs
    storage = new_storage(descriptors[0].dtype, SPEC, CONFIG)
    staging = new_tiles(2 * EPILOGUE_STAGES, out) if CONFIG.block_m > WGMMA_M else storage.b_tiles
    gl.warp_specialize(
        [
            (_consumer_warpgroup, (storage, metadata, out, staging, 0, SPEC, CONFIG)),
            (_consumer_warpgroup, (storage, metadata, out, staging, 1, SPEC, CONFIG)),
            (_producer_warp, (storage, descriptors, metadata, SPEC, CONFIG)),
            (_scheduler_warp, (storage, metadata, work_counter_ptr, SPEC, CONFIG)),
        ],
        [4, 1, 1],  # the warps of each partition after the first
        [232, 40, 40],  # their registers for each thread
    )


@gluon.jit
def _scheduler_warp(
    storage: GemmStorage, metadata: gl.tuple, work_counter_ptr: gl.tensor, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Posts each work tile that has blocks, and then a matrix of -1 to end the work."""
    work_index, work_count = gl.program_id(0), 0
    while work_index < SPEC.work_tiles:
        work = _work_tile(work_index, metadata, SPEC, CONFIG)
        if work.width > 0:
            pipeline.post(storage.mailbox, work)
            work_count += 1
            pipeline.producer_acquire(storage.mailbox.pipeline, work_count)
        work_index = pipeline.next_work_index(work_counter_ptr)
    pipeline.post(storage.mailbox, (-1, 0, 0, 0, 0))


@gluon.jit
def _work_tile(work_index: gl.tensor, metadata: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> WorkTile:
    """Decodes a work index. A spare group gets a width of 0, and a group of unused slots gets no steps."""
    OUT: gl.constexpr = SPEC.out
    TILES_M: gl.constexpr = OUT.block_rows // CONFIG.block_m
    matrix, group = work_index // (TILES_M * SPEC.groups), work_index // TILES_M % SPEC.groups
    first_slot = gl.load(indices_of(metadata[1][0], OUT, matrix * SPEC.summed, SPEC.groups) + group)
    last_slot = gl.load(indices_of(metadata[1][1], OUT, matrix * SPEC.summed, SPEC.groups) + group)
    num_blocks = clamp(gl.minimum(last_slot, OUT.capacity - 1) + 1 - first_slot, CONFIG.block_n // OUT.block_columns)
    row, _, is_used = block_origin(metadata[0], OUT, matrix * SPEC.summed, clamp(first_slot, OUT.capacity - 1))
    width = gl.where(first_slot >= 0, num_blocks * OUT.block_columns, 0)
    steps = gl.where(is_used, SPEC.summed * ((SPEC.a.columns + CONFIG.block_k - 1) // CONFIG.block_k), 0)
    return WorkTile(matrix, row + work_index % TILES_M * CONFIG.block_m, first_slot, width, steps)


@gluon.jit
def _producer_warp(
    storage: GemmStorage, descriptors: gl.tuple, metadata: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Loads the K steps of each work tile, for each batch index that is summed into it."""
    count, work_count = 0, 0
    work = WorkTile(*pipeline.collect(storage.mailbox, work_count))
    while work.matrix >= 0:
        end_count = count + work.steps
        pipeline.consumer_release(storage.mailbox.pipeline, 0, work.steps <= LOOKAHEAD)
        columns: gl.tuple = ()
        for block in gl.static_range(CONFIG.block_n // SPEC.out.block_columns):
            slot = gl.minimum(work.first_slot + block, SPEC.out.capacity - 1)
            columns = columns + (block_origin(metadata[0], SPEC.out, work.matrix * SPEC.summed, slot)[1],)
        for batch_offset in range(SPEC.summed):
            for step in range(work.steps // SPEC.summed):
                batch = work.matrix * SPEC.summed + batch_offset
                _load_stage(storage, descriptors, work, columns, batch, step * CONFIG.block_k, count, SPEC, CONFIG)
                count += 1
                pipeline.consumer_release(storage.mailbox.pipeline, 0, end_count - count == LOOKAHEAD)
        if work.steps == 0:  # The consumers still run one step on whatever the stage holds, and discard the result.
            mbarrier.arrive(storage.stages.full.index(pipeline.producer_acquire(storage.stages, count)))
            count += 1
        work_count += 1
        work = WorkTile(*pipeline.collect(storage.mailbox, work_count))


@gluon.jit
def _load_stage(
    storage: GemmStorage,
    descriptors: gl.tuple,
    work: WorkTile,
    columns: gl.tuple,
    batch: gl.tensor,
    k: gl.tensor,
    count: gl.tensor,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Fills one pipeline stage. `columns` holds the first column of each block of the group."""
    A_TILES: gl.constexpr = CONFIG.block_m // WGMMA_M
    B_TILES: gl.constexpr = CONFIG.block_n // WGMMA_N
    BLOCK_COLUMNS: gl.constexpr = SPEC.out.block_columns
    stage = pipeline.producer_acquire(storage.stages, count)
    barrier = storage.stages.full.index(stage)
    for num_blocks in gl.static_range(1, len(columns) + 1):
        mbarrier.expect(
            barrier,
            2 * (CONFIG.block_m + num_blocks * BLOCK_COLUMNS) * CONFIG.block_k,
            work.width == num_blocks * BLOCK_COLUMNS,
        )
    for tile_m in gl.static_range(A_TILES):
        coords = tma_coordinates(SPEC.a, panel_index(SPEC.a, batch, 0), work.row + tile_m * WGMMA_M, k)
        tma.async_load(descriptors[0], coords, barrier, storage.a_tiles.index(stage * A_TILES + tile_m))
    for block in gl.static_range(len(columns)):
        tile = storage.b_tiles.index(stage * B_TILES + block * BLOCK_COLUMNS // WGMMA_N)
        tile = tile.slice(block * BLOCK_COLUMNS % WGMMA_N, BLOCK_COLUMNS, 1 if SPEC.b.transposed else 0)
        coords = tma_coordinates(SPEC.b, panel_index(SPEC.b, batch, 0), columns[block], k)
        tma.async_load(descriptors[1], coords, barrier, tile, block * BLOCK_COLUMNS < work.width)


@gluon.jit
def _consumer_warpgroup(
    storage: GemmStorage,
    metadata: gl.tuple,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Computes this warpgroup's part of each work tile, at the full width or at half of it."""
    COLUMN_OFFSET: gl.constexpr = WARPGROUP * (CONFIG.block_n - WGMMA_N)
    count, work_count = 0, 0
    work = WorkTile(*take_work(storage, work_count))
    while work.matrix >= 0:
        context = storage, metadata, out, staging, work, count
        if work.width > COLUMN_OFFSET + WGMMA_N // 2:
            _compute_tile(context, WGMMA_N, WARPGROUP, SPEC, CONFIG)
        else:
            _compute_tile(context, WGMMA_N // 2, WARPGROUP, SPEC, CONFIG)
        count += gl.maximum(work.steps, 1)
        work_count += 1
        work = WorkTile(*take_work(storage, work_count))
    tma.store_wait(0)


@gluon.jit
def _compute_tile(
    context: gl.tuple, COLUMNS: gl.constexpr, WARPGROUP: gl.constexpr, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """The main loop and the epilogue for one warpgroup's `[64, COLUMNS]` part of a work tile."""
    storage, metadata, out, staging, work, count = context
    IS_WIDE: gl.constexpr = CONFIG.block_m == WGMMA_M
    ROW_OFFSET: gl.constexpr = WARPGROUP * (CONFIG.block_m - WGMMA_M)
    acc = new_accumulator(COLUMNS)
    end = count + gl.maximum(work.steps, 1)
    last_stage = pipeline.stage_of(storage.stages, end - 1)
    for step in range(count, end):
        in_flight = issue_wgmma(
            storage, pipeline.consumer_wait(storage.stages, step), acc, step > count, WARPGROUP, SPEC, CONFIG
        )
        acc = warpgroup_mma_wait(1, (in_flight,))
        if IS_WIDE:
            if step == count:
                tma.store_wait(0)
        # A wide tile's epilogue uses its last stage, which is released here in the next work tile's first step.
        pipeline.consumer_release(
            storage.stages, pipeline.stage_of(storage.stages, step - 1), step > (0 if IS_WIDE else count)
        )
    acc = warpgroup_mma_wait(0, (acc,))
    if not IS_WIDE:
        pipeline.consumer_release(storage.stages, last_stage)
    acc = gl.where(work.steps > 0, acc, 0.0)
    if len(metadata[2]) > 0:
        acc = nan_if_overflowed(acc, metadata[2][0], work.matrix)
    if IS_WIDE:
        gl.barrier()  # Every warp must have read the last stage before the epilogue overwrites it.
    subtiles = subtiles_of(acc)
    for index in gl.static_range(len(subtiles)):
        if IS_WIDE:
            buffers = staging.index(2 * last_stage + WARPGROUP).reinterpret(
                out.dtype, [4, WGMMA_M, WGMMA_M], staging.layout
            )
            tile = buffers.index(index)
        else:
            tile = staging.index(WARPGROUP * EPILOGUE_STAGES + index % EPILOGUE_STAGES)
        _store_subtile(
            subtiles[index],
            out,
            tile,
            work,
            ROW_OFFSET,
            WARPGROUP * (CONFIG.block_n - WGMMA_N) + index * WGMMA_M,
            SPEC,
            CONFIG,
        )


@gluon.jit
def _store_subtile(
    values: gl.tensor,
    out: tma.tensor_descriptor,
    tile: gl.shared_memory_descriptor,
    work: WorkTile,
    ROW_OFFSET: gl.constexpr,
    COLUMN_OFFSET: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Stores the 64 x 64 subtile at these offsets in the work tile through `tile`, unless it lies beyond the group."""
    OUT: gl.constexpr = SPEC.out
    if work.width > COLUMN_OFFSET:
        slot = work.first_slot + COLUMN_OFFSET // OUT.block_columns
        if CONFIG.block_m > WGMMA_M:
            # After an odd number of subtiles, the next work tile starts with the buffer that was written last.
            MAY_REUSE_BUFFER: gl.constexpr = OUT.block_columns == WGMMA_M and COLUMN_OFFSET == 0
            tma.store_wait(0 if MAY_REUSE_BUFFER else EPILOGUE_STAGES - 1)
        tma_store(
            out,
            tma_coordinates(OUT, work.matrix * OUT.capacity + slot, work.row + ROW_OFFSET, COLUMN_OFFSET),
            tile,
            values,
        )
