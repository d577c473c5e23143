"""Grouped GEMM and its weight gradient for Hopper, as warp-specialized persistent kernels.

A work tile consists of two tiles of 64 rows, one for each consumer warpgroup. The programs of a cluster take adjacent
columns or, if they share B, every other tile of 64 rows, so that both have equal work at the end of a group. `metadata`
is as in `jbs_kernels.ragged_dot.grouped_gemm`. The scheduler warp posts seven integers for each work tile: the five of
a `dense_output.WorkTile`, then the first batch index and the group.

TMA must stop at the end of a group, so the matrices whose rows it must not overrun are `clipped`: the result in the
product, and both operands in the weight gradient. `SPEC.out.clipped` thus tells the two kernels apart. The rows of a
clipped matrix are numbered through the whole batch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.common.access import panel_index
from jbs_kernels.common.epilogue import EpilogueInputs
from jbs_kernels.hopper import cluster, dense_output, pipeline
from jbs_kernels.hopper.dense_output import B_BOXES, LOOKAHEAD
from jbs_kernels.hopper.gemm import WGMMA_N, GemmStorage, new_storage, tma_coordinates
from jbs_kernels.hopper.stores import new_outputs
from jbs_kernels.hopper.wgmma import WGMMA_M
from jbs_kernels.ragged_dot.grouped_gemm import adds_nothing, dw_tile, group_bounds, product_steps, product_tile
from jbs_kernels.ragged_dot.hopper_gather import gather_warps


@gluon.jit
def hopper_ragged_dot_kernel(
    operands: gl.tuple,
    metadata: gl.tuple,
    raw_inputs: gl.tuple,
    results: gl.tuple,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Multiplies each group of rows by its weights."""
    _grouped_gemm(operands, metadata, raw_inputs, results, SPEC, CONFIG)


@gluon.jit
def hopper_ragged_dot_dw_kernel(
    operands: gl.tuple,
    metadata: gl.tuple,
    raw_inputs: gl.tuple,
    results: gl.tuple,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Computes each group's weight gradient, `x.T @ y` over the group's rows."""
    _grouped_gemm(operands, metadata, raw_inputs, results, SPEC, CONFIG)


@gluon.jit
def _grouped_gemm(
    operands: gl.tuple,
    metadata: gl.tuple,
    raw_inputs: gl.tuple,
    results: gl.tuple,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """The body of both kernels.

    `operands` has a tuple for each product that is summed: A's descriptor, or its pointer if it is gathered, and the
    descriptor of each side of B. `results` is `(work counter, descriptors, reductions)`.
    """
    storage, consumer_masks = (
        new_storage(operands[0][1].dtype, SPEC, CONFIG, 7),
        pipeline.new_scalars(CONFIG.num_stages),
    )
    outputs = new_outputs(results[1], results[2], EpilogueInputs(*raw_inputs), ())
    cluster.publish_barriers(CONFIG)
    gl.warp_specialize(
        [
            (dense_output.consumer_warpgroup, (storage, consumer_masks, outputs, 0, SPEC, CONFIG)),
            (dense_output.consumer_warpgroup, (storage, consumer_masks, outputs, 1, SPEC, CONFIG)),
            (_producer_warp, (storage, consumer_masks, operands, metadata, SPEC, CONFIG)),
            (_scheduler_warp, (storage, metadata, outputs.inputs, results[0], SPEC, CONFIG)),
            (gather_warps, (storage, operands[0][0], metadata, SPEC, CONFIG)),
        ],
        [4, 1, 1, 2],  # the warps of each partition after the first
        [224, 56, 56, 56] if SPEC.gathers else [232, 40, 40, 40],  # their registers for each thread
    )


@gluon.jit
def _scheduler_warp(
    storage: GemmStorage,
    metadata: gl.tuple,
    inputs: EpilogueInputs,
    work_counter_ptr: gl.tensor,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Posts each work tile that has rows, and then a matrix of -1 to end the work."""
    cluster.sync(CONFIG)
    work_index, work_count, work_tiles = (
        cluster.first_work_index(CONFIG),
        0,
        _work_tiles(metadata, inputs, SPEC, CONFIG),
    )
    while work_index < work_tiles:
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
def _work_tiles(metadata: gl.tuple, inputs: EpilogueInputs, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    """Where the work indices end. In the product of one matrix, those that have no tile all come last."""
    TILES_N: gl.constexpr = gl.cdiv(SPEC.out.columns, CONFIG.cluster_n // SPEC.sides)
    if SPEC.out.clipped and SPEC.work_tiles == SPEC.max_tiles_m * TILES_N:
        work_tiles = gl.load(metadata[1] + SPEC.groups + 2) * TILES_N
    else:
        work_tiles = gl.to_tensor(SPEC.work_tiles)
    if not SPEC.out.clipped:
        work_tiles = gl.where(adds_nothing(metadata, inputs, SPEC), 0, work_tiles)
    return work_tiles


@gluon.jit
def _own_part(row: gl.tensor, column: gl.tensor, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """This program's upper row, lower row and column, in the cluster's tile that starts there."""
    if CONFIG.shares_b:
        row += cluster.rank(CONFIG) * WGMMA_M
    else:
        column += cluster.rank(CONFIG) * (WGMMA_N // SPEC.sides)
    return row, row + CONFIG.cluster_m // 2, column


@gluon.jit
def _product_work_tile(work_index: gl.tensor, metadata: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Decodes a work index of the product. The lower warpgroup gets no MMAs if the group ends above its rows.

    The result is `clipped`, so the `matrix` field holds the row at which the group ends, or -1 if there is no tile.
    """
    batch, group, row, column, end = product_tile(work_index, metadata, SPEC, CONFIG)
    upper_row, lower_row, column = _own_part(row, column, SPEC, CONFIG)
    first_step, end_step = product_steps(batch, group, SPEC, CONFIG)
    num_mmas, base = gl.where(lower_row < end, 2, 1) * SPEC.terms * (end_step - first_step), batch * SPEC.out.rows
    return gl.where(row < end, base + end, -1), base + upper_row, base + lower_row, column, num_mmas, batch, group


@gluon.jit
def _dw_work_tile(work_index: gl.tensor, metadata: gl.tuple, SPEC: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Decodes a work index of the weight gradient, whose K steps run over the rows of the group."""
    matrix, group, row, column = dw_tile(work_index, metadata, SPEC, CONFIG)
    steps = 0
    for batch_offset in range(SPEC.summed):
        begin, end = group_bounds(metadata, matrix * SPEC.summed + batch_offset, group, SPEC.groups + 1, SPEC)
        steps += (end - begin + CONFIG.block_k - 1) // CONFIG.block_k
    upper_row, lower_row, column = _own_part(row, column, SPEC, CONFIG)
    return matrix * SPEC.groups + group, upper_row, lower_row, column, 2 * steps, matrix * SPEC.summed, group


@gluon.jit
def _b_coordinates(
    panel: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """The TMA coordinates of each box of a tile of B."""
    coords: gl.tuple = ()
    BOXES: gl.constexpr = B_BOXES if CONFIG.shares_b or SPEC.sides > 1 else 1
    for box in gl.static_range(BOXES):
        coords = coords + (tma_coordinates(SPEC.b, panel, row + box % (B_BOXES // SPEC.sides) * WGMMA_M, k),)
    return coords


@gluon.jit
def _step(
    fields: gl.tuple, batch: gl.tensor, k: gl.tensor, end: gl.tensor, SPEC: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """What `dense_output.load_stage` needs to load a work tile's step at `k`, in a range that stops at `end`."""
    work, a_panel, b_panel = (
        dense_output.WorkTile(*fields[:5]),
        panel_index(SPEC.a, batch, 0),
        panel_index(SPEC.b, batch, 0),
    )
    if SPEC.out.clipped:
        # Here `work.matrix` is the row at which the group ends.
        base, is_active = batch * SPEC.out.rows, (True, work.lower_row < work.matrix)
        a_coords = (
            tma_coordinates(SPEC.a, a_panel, work.upper_row - base, k),
            tma_coordinates(SPEC.a, a_panel, work.lower_row - base, k),
        )
        b_coords = _b_coordinates(b_panel * SPEC.groups + fields[6], work.column, k, SPEC, CONFIG)
    else:
        a_base, b_base, is_active = a_panel * SPEC.a.columns, b_panel * SPEC.b.columns, (True, True)
        a_coords = (
            tma_coordinates(SPEC.a, a_base + end, work.upper_row, a_base + k),
            tma_coordinates(SPEC.a, a_base + end, work.lower_row, a_base + k),
        )
        b_coords = _b_coordinates(b_base + end, work.column, b_base + k, SPEC, CONFIG)
    return a_coords, b_coords, is_active


@gluon.jit
def _producer_warp(
    storage: GemmStorage,
    consumer_masks: gl.shared_memory_descriptor,
    operands: gl.tuple,
    metadata: gl.tuple,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Loads the K steps of each work tile, for each batch index and each product that is summed into it."""
    cluster.sync(CONFIG)
    count, work_count = 0, 0
    fields = pipeline.collect(storage.mailbox, work_count)
    while fields[0] >= 0:
        mmas_left = fields[4]
        pipeline.consumer_release(storage.mailbox.pipeline, 0, mmas_left <= LOOKAHEAD)
        for batch_offset in range(SPEC.summed):
            batch = fields[5] + batch_offset
            if SPEC.out.clipped:
                first_step, end_step = product_steps(batch, fields[6], SPEC, CONFIG)
                begin, end = first_step * CONFIG.block_k, end_step * CONFIG.block_k
            else:
                begin, end = group_bounds(metadata, batch, fields[6], SPEC.groups + 1, SPEC)
            for term in gl.static_range(len(operands)):
                for k in range(begin, end, CONFIG.block_k):
                    mmas_left = dense_output.load_stage(
                        storage,
                        consumer_masks,
                        operands[term],
                        _step(fields, batch, k, end, SPEC, CONFIG),
                        count,
                        mmas_left,
                        SPEC,
                        CONFIG,
                    )
                    count += 1
        work_count += 1
        fields = pipeline.collect(storage.mailbox, work_count)
    cluster.producer_tail(storage.stages, count, CONFIG)
