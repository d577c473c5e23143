"""The main loop of Hopper's GEMMs with a dense result: SpMM and grouped GEMM.

A work tile consists of two 64 x 256 tiles, one for each consumer warpgroup, which share their tiles of B. Its length is
counted in MMAs, where an MMA is one warpgroup's step of `block_k` along K. If A has blocks of 64 rows, a pipeline stage
may hold work for only one of the warpgroups. `consumer_masks` then has a word for each stage, with a bit for each
warpgroup that uses it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from jbs_kernels.common import epilogue
from jbs_kernels.hopper import cluster, pipeline, stores
from jbs_kernels.hopper.gemm import WGMMA_N, GemmStorage, issue_wgmma, subtiles_of, take_work
from jbs_kernels.hopper.stores import EPILOGUE_COLUMNS, Outputs, Place
from jbs_kernels.hopper.wgmma import WGMMA_M, new_accumulator, per_row_like

# The scheduler warp may fetch the next work tile once at most this many MMAs of the current one are left to load.
LOOKAHEAD = gl.constexpr(8)
# A tile of B that is multicast, or that comes from two matrices, is loaded in this many boxes of 64 x 64.
B_BOXES = gl.constexpr(WGMMA_N // WGMMA_M)
# Two NaNs, in either 16-bit type.
PACKED_NANS = gl.constexpr(0x7FFF7FFF)


class WorkTile(NamedTuple):
    """What the scheduler warp posts to the producer warp and the consumer warpgroups."""

    matrix: gl.tensor  # -1 when the work has run out
    upper_row: gl.tensor  # the first row of warpgroup 0's tile
    lower_row: gl.tensor  # the first row of warpgroup 1's tile
    column: gl.tensor
    num_mmas: gl.tensor  # of both warpgroups together


@gluon.jit
def load_stage(
    storage: GemmStorage,
    consumer_masks: gl.shared_memory_descriptor,
    descriptors: gl.tuple,
    step: gl.tuple,
    count: gl.tensor,
    mmas_left: gl.tensor,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Fills one pipeline stage from the producer warp, and returns how many MMAs of the work tile are left to load.

    `descriptors` holds that of A, which is unused if its rows are gathered, and that of each side of B. `step` holds
    the TMA coordinates of the two tiles of A, those of each box of B, and whether each warpgroup uses this stage.
    """
    a_coords, b_coords, is_active = step
    A_TILES: gl.constexpr = 0 if SPEC.gathers else 2
    A_BYTES: gl.constexpr = A_TILES * WGMMA_M * CONFIG.block_k
    stage = pipeline.producer_acquire(storage.stages, count)
    barrier, is_shared = storage.stages.full.index(stage), gl.to_tensor(is_active[0] & is_active[1])
    if SPEC.a.block_rows == WGMMA_M:
        pipeline.write_scalar(consumer_masks, stage, is_active[0] + 2 * is_active[1].to(gl.int32))
    mbarrier.expect(barrier, 2 * WGMMA_N * CONFIG.block_k + 2 * A_BYTES, is_shared)
    mbarrier.expect(barrier, 2 * WGMMA_N * CONFIG.block_k + A_BYTES, ~is_shared)
    for warpgroup in gl.static_range(A_TILES):
        tile, coords = storage.a_tiles.index(2 * stage + warpgroup), a_coords[warpgroup]
        if CONFIG.shares_b:
            tma.async_load(descriptors[0], coords, barrier, tile, is_active[warpgroup])
        else:
            cluster.multicast_load(
                descriptors[0], coords, barrier, tile, count + warpgroup, is_active[warpgroup], CONFIG
            )
    _load_b(storage.b_tiles.index(stage), descriptors[1:], b_coords, barrier, CONFIG)
    remaining = mmas_left - is_active[0] - is_active[1]
    # Releasing the mailbox lets the scheduler warp fetch the next work tile.
    pipeline.consumer_release(storage.mailbox.pipeline, 0, (mmas_left > LOOKAHEAD) & (remaining <= LOOKAHEAD))
    return remaining


@gluon.jit
def _load_b(
    tile: gl.shared_memory_descriptor,
    descriptors: gl.tuple,
    coords: gl.tuple,
    barrier: gl.shared_memory_descriptor,
    CONFIG: gl.constexpr,
) -> None:
    if len(coords) == 1:
        tma.async_load(descriptors[0], coords[0], barrier, tile)
    else:
        boxes = tile.reinterpret(tile.dtype, [B_BOXES, WGMMA_M, CONFIG.block_k], tile.layout)
        for box in gl.static_range(B_BOXES):
            descriptor = descriptors[box * len(descriptors) // B_BOXES]
            if CONFIG.shares_b:
                cluster.multicast_load(descriptor, coords[box], barrier, boxes.index(box), box, True, CONFIG)
            else:
                tma.async_load(descriptor, coords[box], barrier, boxes.index(box))


@gluon.jit
def consumer_warpgroup(
    storage: GemmStorage,
    consumer_masks: gl.shared_memory_descriptor,
    outputs: Outputs,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Runs one consumer warpgroup's main loop and epilogue for every work tile of the program."""
    PARTS: gl.constexpr = WGMMA_N // EPILOGUE_COLUMNS // SPEC.sides
    cluster.sync(CONFIG)
    acc, count, work_count, inputs = new_accumulator(WGMMA_N), 0, 0, outputs.inputs
    pending, adds = stores.nothing_pending(acc, outputs, SPEC), epilogue.adds_to_result(inputs)
    # The end of the work arrives as a work tile with no MMAs, whose iteration stores the last output.
    while pending.place.matrix >= 0:
        fields = take_work(storage, work_count)
        work = WorkTile(*fields[:5])
        row, mmas_left, has_acc = work.lower_row if WARPGROUP else work.upper_row, work.num_mmas, False
        rows = row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, acc.type.layout))
        end = work.matrix if SPEC.out.clipped else SPEC.out.rows
        row_values = epilogue.load_row_values(inputs, rows, end)
        if SPEC.epilogue is not None or outputs.staging[0].dtype.is_fp32():
            # A wgmma that replaces its accumulator still keeps the old one live. Zeros free it for the epilogue.
            acc, has_acc = new_accumulator(WGMMA_N), True
        # A program that shares B has to load its part even if the group ends above its rows.
        has_rows = (row < end).to(gl.int32) if CONFIG.shares_b and SPEC.out.clipped else 1
        while mmas_left > 0:
            stage = pipeline.consumer_wait(storage.stages, count)
            if SPEC.gathers:
                fence_async_shared()
            consumer_mask = pipeline.read_scalar(consumer_masks, stage) if SPEC.a.block_rows == WGMMA_M else 3
            if (consumer_mask >> WARPGROUP) & has_rows:
                in_flight = issue_wgmma(storage, stage, acc, has_acc, WARPGROUP, SPEC, CONFIG)
                if stores.has_next(pending, outputs, SPEC):
                    pending = stores.store_next(pending, outputs, adds, WARPGROUP, SPEC)
                acc, has_acc = warpgroup_mma_wait(0, (in_flight,)), True
            cluster.consumer_release(storage.stages, stage, CONFIG)
            count, mmas_left = count + 1, mmas_left - (consumer_mask & 1) - (consumer_mask >> 1)
        while stores.has_next(pending, outputs, SPEC):
            pending = stores.store_next(pending, outputs, adds, WARPGROUP, SPEC)
        fill = gl.where(has_acc, -1, 0)
        if len(outputs.overflow) > 0:
            fill = gl.where(gl.load(outputs.overflow[0] + gl.maximum(work.matrix, 0)) != 0, PACKED_NANS, fill)
        place, subtiles = Place(work.matrix, row, work.column, fill), ()
        for part in gl.static_range(PARTS):
            tiles = _run_epilogue(acc, part, fields, (rows, end, row_values), outputs, SPEC)
            subtiles = subtiles + stores.store_early(tiles, part, place, outputs, adds, WARPGROUP, SPEC)
        pending = stores.deferred(subtiles, place, outputs, SPEC)
        work_count += 1
    tma.store_wait(0)


@gluon.jit
def _run_epilogue(
    acc: gl.tensor, PART: gl.constexpr, fields: gl.tuple, per_row: gl.tuple, outputs: Outputs, SPEC: gl.constexpr
) -> gl.tuple:
    """Runs the epilogue on one half of the accumulator, or on both if they are two sides. Returns the tiles to store.

    `per_row` holds the rows' numbers, the number at which they end, and their values.
    """
    halves, column = subtiles_of(acc, EPILOGUE_COLUMNS), fields[3] + PART * EPILOGUE_COLUMNS
    rows, end, row_values = per_row
    tiles = halves if SPEC.sides == 2 else (halves[PART],)
    columns = column + gl.arange(0, EPILOGUE_COLUMNS, gl.SliceLayout(0, halves[0].type.layout))[None, :]
    if len(outputs.inputs.biases) > 0:
        tiles = epilogue.add_biases(tiles, outputs.inputs, fields[5], fields[6], columns, SPEC)
    tiles, reductions = epilogue.apply(tiles, columns, [per_row_like(x, halves[0]) for x in row_values], SPEC)
    reductions = [per_row_like(x, acc) for x in reductions]
    epilogue.store_reductions(outputs.reductions, reductions, rows, end, column, EPILOGUE_COLUMNS, SPEC)
    return tiles
