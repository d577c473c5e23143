"""The consumers of Hopper's backward kernels for heads whose gradients do not fit in one warpgroup's registers.

Both warpgroups work on the same 64 resident tokens. The first computes the scores and the weights, and the second the
gradient of the weights. They pass those tiles to each other through shared memory, so no product is computed twice:

- For dK and dV, the first sends its weights and sums dV, and the second sums dK.
- For dQ, each sends its tile to the other, and sums one part of the columns.

If chunks are held in registers, no chunk may be `block_n` wide. A sum would then have the same shape as the product
with the held chunks, and ptxas 12.9 to 13.4 can give the two one set of operand registers, which corrupts the
next step.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from jbs_kernels.attention import hopper_chunks as chunks
from jbs_kernels.attention.backward import scaled_gradient, through_score_function
from jbs_kernels.attention.hopper_mask import apply_mask, drop, function_values, report_nan, step_coords
from jbs_kernels.attention.hopper_producer import (
    Pipelines,
    WorkTile,
    for_one_step,
    next_work_tile,
    part_of,
    read_step,
    resident_tile,
)
from jbs_kernels.attention.hopper_recompute import (
    LSE,
    compute_delta,
    resident_statistic,
    step_statistic,
    weights_of,
)
from jbs_kernels.attention.scores import score_function
from jbs_kernels.attention.specs import Inputs, TokenArray
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M


class Channel(NamedTuple):
    """Carries float32 tiles from one warpgroup to the other."""

    pipeline: pipeline.Pipeline
    tiles: gl.shared_memory_descriptor


@gluon.jit
def new_channel(STAGES: gl.constexpr, CONFIG: gl.constexpr) -> Channel:
    tiles = gl.allocate_shared_memory(
        gl.float32, [STAGES, WGMMA_M, CONFIG.block_n], wgmma.register_order(CONFIG.block_n)
    )
    return Channel(pipeline.new_pipeline(STAGES, 1), tiles)


@gluon.jit
def _send(channel: Channel, count: gl.tensor, values: gl.tensor) -> None:
    stage = pipeline.producer_acquire(channel.pipeline, count)
    channel.tiles.index(stage).store(values)
    pipeline.producer_commit(channel.pipeline, stage)


@gluon.jit
def _times_received(channel: Channel, count: gl.tensor, values: gl.tensor) -> gl.tensor:
    stage = pipeline.consumer_wait(channel.pipeline, count)
    return values * channel.tiles.index(stage).load(values.type.layout)


@gluon.constexpr_function
def _is_safe(result: TokenArray, held_chunks: int, block_n: int) -> bool:
    return not held_chunks or block_n not in result.widths


@gluon.jit
def paired_consumer(
    pipes: Pipelines,
    inputs: Inputs,
    outputs: gl.tuple,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """A consumer warpgroup's loop over work tiles.

    `outputs` is (counters_ptr, the results, the dQ kernel's (out_ptr, delta_ptr), a `Channel` for each sender).
    """
    counters_ptr, results, delta_pointers, channels = outputs
    KV_MAJOR: gl.constexpr = CALL.schedule.kv_major
    RESULT: gl.constexpr = 1 - WARPGROUP if KV_MAJOR else 0
    CHUNKS: gl.constexpr = len(CALL.results[RESULT].widths) // (CONFIG.num_slices if KV_MAJOR else 2)
    FIRST: gl.constexpr = 0 if KV_MAJOR else WARPGROUP * CHUNKS
    summed = pipes.streamed_tiles[RESULT][FIRST : FIRST + CHUNKS]
    source_ptr = ((inputs.k, inputs.v) if KV_MAJOR else (inputs.q, inputs.dout))[WARPGROUP]
    gl.static_assert(_is_safe(CALL.results[RESULT], CONFIG.held_chunks, CONFIG.block_n))
    count, rows_done = 0, 0
    work = next_work_tile(pipes, rows_done, WARPGROUP, CONFIG)
    while work.work_index >= 0:
        statistics: gl.tuple = ()
        if not KV_MAJOR:
            statistics = (resident_statistic(inputs, work, LSE, CALL, CONFIG),)
            if WARPGROUP == 1:
                statistics = statistics + (compute_delta(inputs, work, statistics[0], delta_pointers, CALL, CONFIG),)
        slot = pipeline.consumer_wait(pipes.resident, rows_done)
        tile = resident_tile(pipes, WARPGROUP, slot, WARPGROUP, CONFIG)
        origin = work.matrix * CALL.schedule.num_summed, work.start, part_of(work.work_index, CONFIG)
        held = chunks.hold_chunks(tile, source_ptr, CALL.resident[WARPGROUP], origin, CONFIG)
        acc = chunks.zero_sums(summed)
        for step in range(count, count + work.steps):
            resident = chunks.with_held(
                held, resident_tile(pipes, WARPGROUP, for_one_step(slot), WARPGROUP, CONFIG), CONFIG
            )
            acc = _step(
                acc, (resident, statistics, summed, channels), pipes, inputs, work, step, WARPGROUP, CALL, CONFIG
            )
        pipeline.consumer_release(pipes.resident, slot)
        place = work.matrix, work.start, part_of(work.work_index, CONFIG) if KV_MAJOR else WARPGROUP
        gradient = [scaled_gradient(chunk, RESULT, inputs, work.matrix, CALL) for chunk in acc]
        chunks.store_chunks(gradient, results[RESULT], (), CALL.results[RESULT], place, CONFIG)
        report_nan(acc, counters_ptr, work, CONFIG)
        count += work.steps
        rows_done += 1
        work = next_work_tile(pipes, rows_done, WARPGROUP, CONFIG)


@gluon.jit
def _step(
    acc: gl.tuple,
    operands: gl.tuple,
    pipes: Pipelines,
    inputs: Inputs,
    work: WorkTile,
    count: gl.tensor,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Adds one streamed tile's contribution to this warpgroup's `acc`."""
    resident, statistics, summed, channels = operands
    KV_MAJOR: gl.constexpr = CALL.schedule.kv_major
    slot = pipeline.consumer_wait(pipes.streamed, count)
    products = chunks.issue_products(
        resident, chunks.slot_of(pipes.streamed_tiles[WARPGROUP], slot), CALL.streamed[WARPGROUP]
    )
    step = read_step(pipes, slot, CONFIG)
    coords = step_coords(work, step, CONFIG.block_n, CALL)
    of_score, of_dropout = function_values(pipes, slot, inputs, work, coords, CALL)
    statistic = step_statistic(statistics, WARPGROUP, pipes, slot, CALL, CONFIG)
    products = warpgroup_mma_wait(0, (products,))
    if WARPGROUP == 0:
        outputs = score_function(products, of_score, coords, CALL)
        scores = apply_mask(outputs[0], inputs, work, step, CALL)
        weights = weights_of(scores, statistic, CALL)
        factor = through_score_function(weights, outputs[1:], scores != float("-inf"), CALL.guards_derivative)
    else:
        factor = drop(products, of_dropout, coords, CALL) * CALL.dropout_scale - statistic
    if len(channels) > WARPGROUP:
        _send(channels[WARPGROUP], count, factor)
    if KV_MAJOR and WARPGROUP == 0:
        sums = chunks.issue_accumulate(
            acc, drop(weights, of_dropout, coords, CALL), chunks.slot_of(summed, slot), CALL.v
        )
    else:
        channel = channels[1 - WARPGROUP]
        sums = chunks.issue_accumulate(
            acc, _times_received(channel, count, factor), chunks.slot_of(summed, slot), CALL.k
        )
        pipeline.consumer_release(channel.pipeline, pipeline.stage_of(channel.pipeline, count))
    acc = chunks.wait_for(sums)
    pipeline.consumer_release(pipes.streamed, slot)
    return acc
