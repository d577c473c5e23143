"""The main loop and the overlapped epilogue of Hopper's GEMMs with a dense result: SpMM and grouped GEMM.

A work tile consists of two 64 x 256 tiles, one for each consumer warpgroup, which share their tiles of B. Its length is
counted in MMAs, where an MMA is one warpgroup's step of `block_k` along K. If A has blocks of 64 rows, a pipeline stage
may hold work for only one of the warpgroups. `consumer_masks` then has a word for each stage, with a bit for each
warpgroup that uses it.

Work tiles are short, so the epilogue must not leave the tensor cores idle. The accumulator is rounded to 16 bits, which
halves its registers, and is stored one 64 x 64 subtile at a time during the first MMAs of the next work tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from jbs_kernels.hopper import cluster, pipeline
from jbs_kernels.hopper.gemm import (
    EPILOGUE_STAGES,
    WGMMA_N,
    GemmStorage,
    issue_wgmma,
    subtiles_of,
    take_work,
    tma_coordinates,
)
from jbs_kernels.hopper.wgmma import WGMMA_M, new_accumulator, pack_accumulator, tma_store, unpack

# The scheduler warp may fetch the next work tile once at most this many MMAs of the current one are left to load.
LOOKAHEAD = gl.constexpr(8)
SUBTILES = gl.constexpr(WGMMA_N // WGMMA_M)
# Two NaNs, in either 16-bit type.
PACKED_NANS = gl.constexpr(0x7FFF7FFF)


class WorkTile(NamedTuple):
    """What the scheduler warp posts to the producer warp and the consumer warpgroups."""

    matrix: gl.tensor  # -1 when the work has run out
    upper_row: gl.tensor  # the first row of warpgroup 0's tile
    lower_row: gl.tensor  # the first row of warpgroup 1's tile
    column: gl.tensor
    num_mmas: gl.tensor  # of both warpgroups together


class PendingOutput(NamedTuple):
    """The part of a finished tile that a warpgroup has yet to store."""

    subtiles: gl.tuple  # as packed pairs of 16-bit values, with the next subtile to store first
    num_stored: gl.tensor
    matrix: gl.tensor
    row: gl.tensor
    column: gl.tensor
    fill: gl.tensor  # if not negative, a packed pair (zeros or NaNs) to store in place of every value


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

    `descriptors` are those of A and B. `step` holds the TMA coordinates of the two tiles of A, those of the tile of B,
    and for each warpgroup whether it uses this stage.
    """
    a_coords, b_coords, is_active = step
    stage = pipeline.producer_acquire(storage.stages, count)
    barrier, is_shared = storage.stages.full.index(stage), gl.to_tensor(is_active[0] & is_active[1])
    if SPEC.a.block_rows == WGMMA_M:
        pipeline.write_scalar(consumer_masks, stage, is_active[0] + 2 * is_active[1].to(gl.int32))
    mbarrier.expect(barrier, 2 * (WGMMA_N + 2 * WGMMA_M) * CONFIG.block_k, is_shared)
    mbarrier.expect(barrier, 2 * (WGMMA_N + WGMMA_M) * CONFIG.block_k, ~is_shared)
    for warpgroup in gl.static_range(2):
        tile = storage.a_tiles.index(2 * stage + warpgroup)
        cluster.multicast_load(
            descriptors[0], a_coords[warpgroup], barrier, tile, count + warpgroup, is_active[warpgroup], CONFIG
        )
    tma.async_load(descriptors[1], b_coords, barrier, storage.b_tiles.index(stage))
    remaining = mmas_left - is_active[0] - is_active[1]
    # Releasing the mailbox lets the scheduler warp fetch the next work tile.
    pipeline.consumer_release(storage.mailbox.pipeline, 0, (mmas_left > LOOKAHEAD) & (remaining <= LOOKAHEAD))
    return remaining


@gluon.jit
def consumer_warpgroup(
    storage: GemmStorage,
    consumer_masks: gl.shared_memory_descriptor,
    biases: gl.tuple,
    overflow: gl.tuple,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Runs one consumer warpgroup's main loop and epilogue for every work tile of the program.

    `biases` is empty or holds a pointer to a bias for each row. `overflow` is empty or holds a pointer to an overflow
    flag for each matrix. `staging` is the epilogue's shared memory.
    """
    cluster.sync(CONFIG)
    acc, count, work_count, zero = new_accumulator(WGMMA_N), 0, 0, gl.to_tensor(0)
    output = PendingOutput(_packed_subtiles(acc, out), zero + SUBTILES, zero, zero, zero, zero)
    # The end of the work arrives as a work tile with no MMAs, whose iteration stores the last output.
    while output.matrix >= 0:
        work = WorkTile(*take_work(storage, work_count)[:5])
        row, mmas_left, has_acc = work.lower_row if WARPGROUP else work.upper_row, work.num_mmas, False
        if len(biases) > 0:
            rows = row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, acc.type.layout))
            bias = gl.load(biases[0] + rows, rows < SPEC.out.rows, 0)
            # Start from zeros, because selecting between the accumulator and zeros after the loop spills registers.
            acc, has_acc = new_accumulator(WGMMA_N), True
        while mmas_left > 0:
            stage = pipeline.consumer_wait(storage.stages, count)
            consumer_mask = pipeline.read_scalar(consumer_masks, stage) if SPEC.a.block_rows == WGMMA_M else 3
            if (consumer_mask >> WARPGROUP) & 1:
                in_flight = issue_wgmma(storage, stage, acc, has_acc, WARPGROUP, SPEC, CONFIG)
                if output.num_stored < SUBTILES:
                    output = _store_subtile(output, out, staging, WARPGROUP, SPEC, CONFIG)
                acc, has_acc = warpgroup_mma_wait(0, (in_flight,)), True
            cluster.consumer_release(storage.stages, stage, CONFIG)
            count, mmas_left = count + 1, mmas_left - (consumer_mask & 1) - (consumer_mask >> 1)
        while output.num_stored < SUBTILES:
            output = _store_subtile(output, out, staging, WARPGROUP, SPEC, CONFIG)
        if len(biases) > 0:
            acc += bias.to(gl.float32)[:, None]
        fill = gl.where(has_acc, -1, 0)
        if len(overflow) > 0:
            fill = gl.where(gl.load(overflow[0] + gl.maximum(work.matrix, 0)) != 0, PACKED_NANS, fill)
        output = PendingOutput(_packed_subtiles(acc, out), zero, work.matrix, row, work.column, fill)
        work_count += 1
    tma.store_wait(0)


@gluon.jit
def _packed_subtiles(acc: gl.tensor, out: tma.tensor_descriptor) -> gl.tuple:
    """Splits the accumulator into 64 x 64 subtiles, and rounds each to packed pairs of the output's dtype."""
    subtiles = subtiles_of(acc)
    packed: gl.tuple = ()
    for index in gl.static_range(SUBTILES):
        packed = packed + (pack_accumulator(subtiles[index], out.dtype),)
    return packed


@gluon.jit
def _store_subtile(
    output: PendingOutput,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> PendingOutput:
    """Starts the TMA store of the next subtile, and returns what is then left to store."""
    subtiles, num_stored, matrix, row, column, fill = output
    values = unpack(gl.where(fill < 0, subtiles[0], fill.to(gl.uint32)), out.dtype)
    tile = staging.index(WARPGROUP * EPILOGUE_STAGES + num_stored % EPILOGUE_STAGES)
    tma.store_wait(EPILOGUE_STAGES - 1)
    coords = tma_coordinates(SPEC.out, matrix, row, column + num_stored * WGMMA_M)
    # The output is evicted first, because L2 is needed for the operands.
    tma_store(out, coords, tile, values.permute(1, 0) if SPEC.out.transposed else values, EVICT_FIRST=True)
    return PendingOutput(subtiles[1:] + subtiles[3:], num_stored + 1, matrix, row, column, fill)
