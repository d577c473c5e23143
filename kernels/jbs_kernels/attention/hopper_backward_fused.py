"""FlashAttention's fused backward pass on Hopper: dQ, dK and dV from one kv_major kernel.

It takes five matmuls for each tile, where the two separate kernels take seven. Both consumer warpgroups write their
gradients of the scores to shared memory. Each then multiplies that whole tile by one half of the keys' `head_dim`, and
hands the result to `hopper_dq_writer`. It does so a step late, which lets one warpgroup run ahead of the other.

The warpgroups take turns on the tensor cores. A turn runs from the three sums of one step through the two products that
start the next, and the other warpgroup computes its weights meanwhile.

Both head dimensions are padded to 64 or to 128, and a step covers 64 queries.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention import hopper_chunks as chunks
from jbs_kernels.attention import hopper_dq_writer as writer
from jbs_kernels.attention.backward import scaled_gradient
from jbs_kernels.attention.hopper_mask import report_nan
from jbs_kernels.attention.hopper_producer import (
    Pipelines,
    WorkTile,
    for_one_step,
    next_work_tile,
    resident_tile,
    run_warps,
)
from jbs_kernels.attention.hopper_recompute import issue_recompute, recompute
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M


class Outputs(NamedTuple):
    counters_ptr: gl.tensor
    results: gl.tuple  # the descriptors of dk and dv
    dq: tma.tensor_descriptor
    staging: writer.Staging  # The epilogue borrows it.
    dscores: gl.shared_memory_descriptor  # each warpgroup's tile, for two steps
    exchange: pipeline.Pipeline  # full once both have written a step's tile, and have read those of the step before


@gluon.jit
def hopper_attention_dqkv_kernel(
    raw_inputs: gl.tuple,
    resident: gl.tuple,
    streamed: gl.tuple,
    counters_ptr: gl.tensor,
    results: gl.tuple,
    dq: tma.tensor_descriptor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Writes dK and dV to `results`, and the unscaled dQ to `dq`, with each tile in `wgmma.register_order`."""
    dscores = gl.allocate_shared_memory(results[0].dtype, [4, WGMMA_M, CONFIG.block_n], gl.NVMMASharedLayout(128, 16))
    exchange = pipeline.Pipeline(pipeline.new_barriers(2, 8), ())
    outputs = Outputs(counters_ptr, results, dq, writer.new_staging(), dscores, exchange)
    run_warps(_role, raw_inputs, resident, streamed, counters_ptr, outputs, CALL, CONFIG)


@gluon.jit
def _role(
    pipes: Pipelines, inputs: Inputs, outputs: Outputs, NUMBER: gl.constexpr, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    if CONFIG.num_consumers > NUMBER:
        _consumer(pipes, inputs, outputs, NUMBER, CALL, CONFIG)
    else:
        PARITY: gl.constexpr = NUMBER - CONFIG.num_consumers
        writer.writer_warp(pipes, inputs, outputs.staging, outputs.dq, outputs.counters_ptr, PARITY, CALL, CONFIG)


@gluon.jit
def _consumer(
    pipes: Pipelines,
    inputs: Inputs,
    outputs: Outputs,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """A consumer warpgroup's loop over work tiles."""
    count, rows_done = 0, 0
    if WARPGROUP == 1:
        pipeline.ping_pong_arrive(WARPGROUP)
    work = next_work_tile(pipes, rows_done, WARPGROUP, CONFIG)
    while work.work_index >= 0:
        accs = wgmma.new_accumulator(CALL.k.padded_dim), wgmma.new_accumulator(CALL.v.padded_dim)
        pipeline.consumer_wait(pipes.resident, rows_done)
        for step in range(count, count + work.steps):
            accs = _step(accs, pipes, inputs, work, step, step - count, outputs, WARPGROUP, CALL, CONFIG)
        count += work.steps
        if work.steps > 0:
            _end_turn(outputs, count, work.steps, WARPGROUP)
            dq = warpgroup_mma_wait(0, (_issue_dq(pipes, count - 1, outputs, WARPGROUP, CALL, CONFIG),))
            writer.stage_half(outputs.staging, dq, count - 1, WARPGROUP)
            writer.commit_half(outputs.staging, count - 1, True, WARPGROUP)
        pipeline.consumer_release(pipes.resident, 0)
        like = resident_tile(pipes, 0, 0, WARPGROUP, CONFIG)[0]
        staging = writer.acquire_half(outputs.staging, count, WARPGROUP).reinterpret(
            like.dtype, like.shape, like.layout
        )
        for index in gl.static_range(2):
            gradient = scaled_gradient(accs[index], index, inputs, work.matrix, CALL)
            place = work.matrix, work.start, 0
            chunks.store_chunks((gradient,), outputs.results[index], (staging,), CALL.results[index], place, CONFIG)
            report_nan(accs[index : index + 1], outputs.counters_ptr, work, CONFIG)
            tma.store_wait(0)
        rows_done += 1
        work = next_work_tile(pipes, rows_done, WARPGROUP, CONFIG)


@gluon.jit
def _step(
    accs: gl.tuple,
    pipes: Pipelines,
    inputs: Inputs,
    work: WorkTile,
    count: gl.tensor,
    done: gl.tensor,
    outputs: Outputs,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Adds one tile of queries to `accs`, which is (dk, dv), and stages the previous tile's dQ.

    `done` steps of the tile row came before this one. If there were none, its dQ is discarded.
    """
    hidden = for_one_step(0)
    resident = [resident_tile(pipes, index, hidden, WARPGROUP, CONFIG) for index in (0, 1)]
    issued = issue_recompute(resident, pipes, count, CALL)
    _end_turn(outputs, count, done, WARPGROUP)
    slot, weights, dscores = recompute(issued, (), pipes, inputs, work, count, CALL, CONFIG)
    q, dout = chunks.slot_of(pipes.streamed_tiles[0], slot), chunks.slot_of(pipes.streamed_tiles[1], slot)
    pipeline.ping_pong_wait(WARPGROUP)
    dv = chunks.issue_accumulate(accs[1:], weights, dout, CALL.v)
    dq = _issue_dq(pipes, count - 1, outputs, WARPGROUP, CALL, CONFIG)
    outputs.dscores.index(2 * (count & 1) + WARPGROUP).store(dscores.to(outputs.dscores.dtype))
    dk = chunks.issue_accumulate(accs[:1], dscores, q, CALL.k)
    writer.stage_half(outputs.staging, warpgroup_mma_wait(1, (dq,)), count - gl.minimum(done, 1), WARPGROUP)
    accs = warpgroup_mma_wait(0, dk + dv)
    pipeline.consumer_release(pipes.streamed, slot)
    return accs


@gluon.jit
def _end_turn(outputs: Outputs, count: gl.tensor, done: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    """Ends the turn of the step before `count`, if the tile row has `done` one, and hands on what that step stored.

    This comes after the next products are issued, so that they run while the fence waits for the stores.
    """
    if done > 0:
        pipeline.ping_pong_arrive(WARPGROUP)
    writer.commit_half(outputs.staging, count - 2, done > 1, WARPGROUP)
    pipeline.warp_commit(outputs.exchange, count - 1 & 1, done > 0)


@gluon.jit
def _issue_dq(
    pipes: Pipelines,
    count: gl.tensor,
    outputs: Outputs,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Waits for both warpgroups' `dscores` of a step, and issues their product with this one's half of the keys."""
    HALF: gl.constexpr = CALL.q.padded_dim // 2
    FIRST: gl.constexpr = WARPGROUP * HALF
    COLUMNS: gl.constexpr = writer.BOX_COLUMNS if CALL.q.head_dim <= FIRST + writer.BOX_COLUMNS else HALF
    pipeline.consumer_wait(outputs.exchange, count, count >= 0)
    dq, hidden = wgmma.new_accumulator(COLUMNS), for_one_step(0)
    for group in gl.static_range(2):
        keys = resident_tile(pipes, 0, hidden, group, CONFIG)[0].slice(FIRST, COLUMNS, 1)
        dscores = outputs.dscores.index(2 * (count & 1) + group).permute((1, 0))
        dq = warpgroup_mma(dscores, keys, dq, use_acc=group > 0, is_async=True)
    return dq
