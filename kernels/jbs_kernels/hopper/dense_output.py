"""Jobs of two strips of 64 rows in a dense result: how a step is loaded, and how each warpgroup sums its strip.

Where A is in blocks of 64 rows, a step may be for one strip alone, and `takers` has a bit for each that a slot is for.

Jobs are short, so a result does not hold up the tensor cores: it is rounded into half its registers, and leaves a
square at a time during the first steps of the next job.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from jbs_kernels.hopper import cluster, pipeline
from jbs_kernels.hopper.gemm import STAGED, WGMMA_N, GemmStorage, issue_wgmma, subtiles_of, take_work, tma_coordinates
from jbs_kernels.hopper.wgmma import WGMMA_M, new_accumulator, pack_accumulator, tma_store, unpack

# How much of a job's work is left to load when the next is drawn.
LEAD = gl.constexpr(8)
SUBTILES = gl.constexpr(WGMMA_N // WGMMA_M)
# Two NaNs, in either 16-bit type.
NANS = gl.constexpr(0x7FFF7FFF)


class WorkTile(NamedTuple):
    matrix: gl.tensor  # -1 when the work has run out
    upper: gl.tensor  # the first row of a strip
    lower: gl.tensor
    column: gl.tensor
    work: gl.tensor  # the steps of both warpgroups together


class Result(NamedTuple):
    """What a warpgroup has yet to store."""

    squares: gl.tuple  # as pairs of entries, with the next one first
    sent: gl.tensor
    matrix: gl.tensor
    row: gl.tensor
    column: gl.tensor
    fill: gl.tensor  # unless negative, the pair to store in place of each


@gluon.jit
def load_stage(
    storage: GemmStorage,
    takers: gl.shared_memory_descriptor,
    sources: gl.tuple,
    step: gl.tuple,
    count: gl.tensor,
    left: gl.tensor,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Loads a step of a job that has `left` of its work to go, and returns what is left then."""
    a_corners, b_corner, takes = step
    slot = pipeline.producer_acquire(storage.stages, count)
    barrier, is_shared = storage.stages.full.index(slot), gl.to_tensor(takes[0] & takes[1])
    if SPEC.a.block_rows == WGMMA_M:
        pipeline.write_scalar(takers, slot, takes[0] + 2 * takes[1].to(gl.int32))
    mbarrier.expect(barrier, 2 * (WGMMA_N + 2 * WGMMA_M) * CONFIG.block_k, is_shared)
    mbarrier.expect(barrier, 2 * (WGMMA_N + WGMMA_M) * CONFIG.block_k, ~is_shared)
    for group in gl.static_range(2):
        tile = storage.a_tiles.index(2 * slot + group)
        cluster.multicast_load(sources[0], a_corners[group], barrier, tile, count + group, takes[group], CONFIG)
    tma.async_load(sources[1], b_corner, barrier, storage.b_tiles.index(slot))
    after = left - takes[0] - takes[1]
    pipeline.consumer_release(storage.work.pipeline, 0, (left > LEAD) & (after <= LEAD))
    return after


@gluon.jit
def consumer_warpgroup(
    storage: GemmStorage,
    takers: gl.shared_memory_descriptor,
    biases: gl.tuple,
    flags: gl.tuple,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    cluster.sync(CONFIG)
    total, count, jobs, nothing = new_accumulator(WGMMA_N), 0, 0, gl.to_tensor(0)
    result = Result(_rounded(total, out), nothing + SUBTILES, nothing, nothing, nothing, nothing)
    while result.matrix >= 0:  # The notice of the end is a job of no steps, in which the last result leaves.
        job = WorkTile(*take_work(storage, jobs)[:5])
        row, left, has_sum = job.lower if GROUP else job.upper, job.work, False
        if len(biases) > 0:
            rows = row + gl.arange(0, WGMMA_M, gl.SliceLayout(1, total.type.layout))
            bias = gl.load(biases[0] + rows, rows < SPEC.out.rows, 0)
            total, has_sum = (
                new_accumulator(WGMMA_N),
                True,
            )  # Choosing between a sum and zeros afterwards spills registers.
        while left > 0:
            slot = pipeline.consumer_wait(storage.stages, count)
            bits = pipeline.read_scalar(takers, slot) if SPEC.a.block_rows == WGMMA_M else 3
            if (bits >> GROUP) & 1:
                pending = issue_wgmma(storage, slot, total, has_sum, GROUP, SPEC, CONFIG)
                if result.sent < SUBTILES:
                    result = _store_subtile(result, out, staging, GROUP, SPEC, CONFIG)
                total, has_sum = warpgroup_mma_wait(0, (pending,)), True
            cluster.consumer_release(storage.stages, slot, CONFIG)
            count, left = count + 1, left - (bits & 1) - (bits >> 1)
        while result.sent < SUBTILES:
            result = _store_subtile(result, out, staging, GROUP, SPEC, CONFIG)
        if len(biases) > 0:
            total += bias.to(gl.float32)[:, None]
        fill = gl.where(has_sum, -1, 0)
        if len(flags) > 0:
            fill = gl.where(gl.load(flags[0] + gl.maximum(job.matrix, 0)) != 0, NANS, fill)
        result = Result(_rounded(total, out), nothing, job.matrix, row, job.column, fill)
        jobs += 1
    tma.store_wait(0)


@gluon.jit
def _rounded(total: gl.tensor, out: tma.tensor_descriptor) -> gl.tuple:
    squares = subtiles_of(total)
    pairs: gl.tuple = ()
    for index in gl.static_range(SUBTILES):
        pairs = pairs + (pack_accumulator(squares[index], out.dtype),)
    return pairs


@gluon.jit
def _store_subtile(
    result: Result,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    CONFIG: gl.constexpr,
) -> Result:
    squares, sent, matrix, row, column, fill = result
    values = unpack(gl.where(fill < 0, squares[0], fill.to(gl.uint32)), out.dtype)
    tile = staging.index(GROUP * STAGED + sent % STAGED)
    tma.store_wait(STAGED - 1)
    corner = tma_coordinates(SPEC.out, matrix, row, column + sent * WGMMA_M)
    # L2 is needed for the operands.
    tma_store(out, corner, tile, values.permute(1, 0) if SPEC.out.transposed else values, EVICT_FIRST=True)
    return Result(squares[1:] + squares[3:], sent + 1, matrix, row, column, fill)
