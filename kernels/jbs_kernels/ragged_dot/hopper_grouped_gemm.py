"""Grouped GEMM and its weight gradient for Hopper, as warp-specialized persistent kernels.

A work tile consists of two tiles of 64 rows, one for each consumer warpgroup, and the programs of a cluster take
adjacent columns. `metadata` is as in `jbs_kernels.ragged_dot.grouped_gemm`. The scheduler warp posts seven integers for
each work tile: the five of a `dense_output.WorkTile`, then the first batch index and the group.

TMA must stop at the end of a group, so the matrices whose rows it must not overrun are `clipped`: the result in the
product, and both operands in the weight gradient. `SPEC.out.clipped` thus tells the two kernels apart. The rows of a
clipped matrix are numbered through the whole batch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.common.access import panel_index
from jbs_kernels.hopper import cluster, dense_output, pipeline
from jbs_kernels.hopper.dense_output import LOOKAHEAD
from jbs_kernels.hopper.gemm import EPILOGUE_STAGES, WGMMA_N, GemmStorage, new_storage, tma_coordinates
from jbs_kernels.hopper.wgmma import WGMMA_M, new_tiles
from jbs_kernels.ragged_dot.grouped_gemm import dw_tile, group_bounds, product_tile


@gluon.jit
def hopper_ragged_dot_kernel(
    descriptors: gl.tuple, metadata: gl.tuple, outputs: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Multiplies each group of rows by its weights."""
    _grouped_gemm(descriptors, metadata, outputs, SPEC, CONFIG)


@gluon.jit
def hopper_ragged_dot_dw_kernel(
    descriptors: gl.tuple, metadata: gl.tuple, outputs: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Computes each group's weight gradient, `x.T @ y` over the group's rows."""
    _grouped_gemm(descriptors, metadata, outputs, SPEC, CONFIG)


@gluon.jit
def _grouped_gemm(
    descriptors: gl.tuple, metadata: gl.tuple, outputs: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """The body of both kernels. `descriptors` is A's and B's, and `outputs` is `(work counter, result descriptor)`."""
    work_counter_ptr, out = outputs
    storage, staging = new_storage(descriptors, SPEC, CONFIG, 7), new_tiles(2 * EPILOGUE_STAGES, out)
    consumer_masks = pipeline.new_scalars(CONFIG.num_stages)
    cluster.publish_barriers(CONFIG)
    gl.warp_specialize(
        [
            (dense_output.consumer_warpgroup, (storage, consumer_masks, (), (), out, staging, 0, SPEC, CONFIG)),
            (dense_output.consumer_warpgroup, (storage, consumer_masks, (), (), out, staging, 1, SPEC, CONFIG)),
            (_producer_warp, (storage, consumer_masks, descriptors, metadata, SPEC, CONFIG)),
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
    """Posts each work tile that has rows, and then a matrix of -1 to end the work."""
    cluster.sync(CONFIG)
    work_index, work_count = cluster.first_work_index(CONFIG), 0
    while work_index < SPEC.work_tiles:
        work = (
            _product_work_tile(work_index, metadata, SPEC, CONFIG)
            if SPEC.out.clipped
            else _dw_work_tile(work_index, metadata, SPEC, CONFIG)
        )
        if work[0] >= 0:  # its `matrix` field
            pipeline.post(storage.mailbox, work)
            work_count += 1
            pipeline.producer_acquire(storage.mailbox.pipeline, work_count)
        work_index = cluster.next_work_index(work_counter_ptr, work_index, CONFIG)
    pipeline.post(storage.mailbox, (-1, 0, 0, 0, 0, 0, 0))


@gluon.jit
def _product_work_tile(work_index: gl.tensor, metadata: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Decodes a work index of the product. The lower warpgroup gets no MMAs if the group ends above its rows.

    The result is `clipped`, so the `matrix` field holds the row at which the group ends, or -1 if there is no tile.
    """
    STEPS: gl.constexpr = (SPEC.a.columns + CONFIG.block_k - 1) // CONFIG.block_k
    batch, group, row, column, end = product_tile(work_index, metadata, SPEC, CONFIG)
    num_mmas = gl.where(group < SPEC.groups, gl.where(row + WGMMA_M < end, 2 * STEPS, STEPS), 0)
    base, column = batch * SPEC.out.rows, column + cluster.rank(CONFIG) * WGMMA_N
    return gl.where(row < end, base + end, -1), base + row, base + row + WGMMA_M, column, num_mmas, batch, group


@gluon.jit
def _dw_work_tile(work_index: gl.tensor, metadata: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Decodes a work index of the weight gradient, whose K steps run over the rows of the group."""
    matrix, group, row, column = dw_tile(work_index, metadata, SPEC, CONFIG)
    steps = 0
    for batch_offset in range(SPEC.summed):
        begin, end = group_bounds(metadata, matrix * SPEC.summed + batch_offset, group, SPEC.groups + 1, SPEC)
        steps += (end - begin + CONFIG.block_k - 1) // CONFIG.block_k
    column += cluster.rank(CONFIG) * WGMMA_N
    return matrix * SPEC.groups + group, row, row + WGMMA_M, column, 2 * steps, matrix * SPEC.summed, group


@gluon.jit
def _producer_warp(
    storage: GemmStorage,
    consumer_masks: gl.shared_memory_descriptor,
    descriptors: gl.tuple,
    metadata: gl.tuple,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Loads the K steps of each work tile, for each batch index that is summed into it."""
    cluster.sync(CONFIG)
    count, work_count = 0, 0
    fields = pipeline.collect(storage.mailbox, work_count)
    while fields[0] >= 0:
        work, mmas_left = dense_output.WorkTile(*fields[:5]), fields[4]
        pipeline.consumer_release(storage.mailbox.pipeline, 0, mmas_left <= LOOKAHEAD)
        for batch_offset in range(SPEC.summed):
            batch, group = fields[5] + batch_offset, fields[6]
            a_panel, b_panel = panel_index(SPEC.a, batch, 0), panel_index(SPEC.b, batch, 0)
            if SPEC.out.clipped:
                begin, end = 0, gl.where(work.num_mmas > 0, SPEC.a.columns, 0)
            else:
                begin, end = group_bounds(metadata, batch, group, SPEC.groups + 1, SPEC)
            for k in range(begin, end, CONFIG.block_k):
                if SPEC.out.clipped:
                    # Here `work.matrix` is the row at which the group ends.
                    row, is_active = work.upper_row - batch * SPEC.out.rows, (True, work.lower_row < work.matrix)
                    a_coords = (
                        tma_coordinates(SPEC.a, a_panel, row, k),
                        tma_coordinates(SPEC.a, a_panel, row + WGMMA_M, k),
                    )
                    b_coords = tma_coordinates(SPEC.b, b_panel * SPEC.groups + group, work.column, k)
                else:
                    a_base, b_base, is_active = a_panel * SPEC.a.columns, b_panel * SPEC.b.columns, (True, True)
                    a_coords = (
                        tma_coordinates(SPEC.a, a_base + end, work.upper_row, a_base + k),
                        tma_coordinates(SPEC.a, a_base + end, work.lower_row, a_base + k),
                    )
                    b_coords = tma_coordinates(SPEC.b, b_base + end, work.column, b_base + k)
                mmas_left = dense_output.load_stage(
                    storage,
                    consumer_masks,
                    descriptors,
                    (a_coords, b_coords, is_active),
                    count,
                    mmas_left,
                    SPEC,
                    CONFIG,
                )
                count += 1
        work_count += 1
        fields = pipeline.collect(storage.mailbox, work_count)
    cluster.producer_tail(storage.stages, count, CONFIG)
