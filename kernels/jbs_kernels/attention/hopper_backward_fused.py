"""FlashAttention's fused backward pass on Hopper: dQ, dK and dV from one kv_major kernel.

It takes five matmuls for each tile, where the two separate kernels take seven. Both consumer warpgroups write their
gradients of the scores to shared memory. Each then multiplies that whole tile by one half of the keys' `head_dim`, and
hands the result to a writer warp, which adds it to a float32 dQ through TMA.

Each tile of dQ has a counter of the tile rows that have added to it. A writer waits for its turn, so the sums have a
fixed order. The mask is the band between `CONFIG.diagonals`, which tells a writer how many rows come before its own.
The rows start from their last query, so that each follows closely behind the one before.

Both head dimensions are padded to 128, and a step covers 64 queries.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention import hopper_chunks as chunks
from jbs_kernels.attention.backward import scaled_gradient
from jbs_kernels.attention.hopper_mask import report_nan
from jbs_kernels.attention.hopper_producer import (
    Pipelines,
    WorkTile,
    for_one_step,
    next_work_tile,
    read_step,
    resident_tile,
    run_warps,
)
from jbs_kernels.attention.hopper_recompute import recompute
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.ptx import emit
from jbs_kernels.hopper.wgmma import WGMMA_M


class Outputs(NamedTuple):
    counters_ptr: gl.tensor
    results: gl.tuple  # the descriptors of dk and dv
    dq: tma.tensor_descriptor  # with a box for each half of each tile, in `wgmma.register_order`
    staging: gl.shared_memory_descriptor  # each warpgroup's half of a tile of dQ. The epilogue borrows it.
    staged: gl.tuple  # the pipeline from each warpgroup to its writer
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
    """Writes dK and dV to `results`, and the unscaled dQ to `dq`. The counters of its tiles follow the NaN flags."""
    dscores = gl.allocate_shared_memory(results[0].dtype, [4, WGMMA_M, CONFIG.block_n], gl.NVMMASharedLayout(128, 16))
    staging = gl.allocate_shared_memory(gl.float32, [2, WGMMA_M, WGMMA_M], wgmma.register_order(WGMMA_M))
    staged = pipeline.new_pipeline(1, 1, 4), pipeline.new_pipeline(1, 1, 4)
    exchange = pipeline.Pipeline(pipeline.new_barriers(2, 8), ())
    outputs = Outputs(counters_ptr, results, dq, staging, staged, dscores, exchange)
    run_warps(_role, raw_inputs, resident, streamed, counters_ptr, outputs, CALL, CONFIG)


@gluon.jit
def _role(
    pipes: Pipelines, inputs: Inputs, outputs: Outputs, NUMBER: gl.constexpr, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    if CONFIG.num_consumers > NUMBER:
        _consumer(pipes, inputs, outputs, NUMBER, CALL, CONFIG)
    else:
        _writer_warp(pipes, outputs, NUMBER - CONFIG.num_consumers, CALL, CONFIG)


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
    work = next_work_tile(pipes, rows_done, WARPGROUP, CONFIG)
    while work.work_index >= 0:
        accs = wgmma.new_accumulator(CALL.k.padded_dim), wgmma.new_accumulator(CALL.v.padded_dim)
        pipeline.consumer_wait(pipes.resident, rows_done)
        for step in range(count, count + work.steps):
            accs = _step(accs, pipes, inputs, work, step, step > count, outputs, WARPGROUP, CALL, CONFIG)
        count += work.steps
        pipeline.consumer_wait(outputs.exchange, count - 1)
        dq = warpgroup_mma_wait(0, (_issue_dq(pipes, count - 1, outputs, WARPGROUP, CONFIG),))
        _stage(dq, count - 1, outputs, WARPGROUP)
        _commit(True, outputs, WARPGROUP)
        pipeline.consumer_release(pipes.resident, 0)
        like = resident_tile(pipes, 0, 0, WARPGROUP, CONFIG)[0]
        staging = outputs.staging.index(WARPGROUP).reinterpret(like.dtype, like.shape, like.layout)
        pipeline.producer_acquire(outputs.staged[WARPGROUP], count)
        for index in gl.static_range(2):
            gradient = scaled_gradient(accs[index], index, inputs, work.matrix, CALL)
            place = work.matrix, work.start, 0
            chunks.store_chunks((gradient,), outputs.results[index], (staging,), CALL.results[index], place, CONFIG)
            report_nan(accs[index : index + 1], outputs.counters_ptr, work, CONFIG)
            tma.store_wait(0)
        rows_done += 1
        work = next_work_tile(pipes, rows_done, WARPGROUP, CONFIG)


@gluon.jit
def _issue_dq(
    pipes: Pipelines, count: gl.tensor, outputs: Outputs, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """Issues the product of both warpgroups' `dscores` of a step with this warpgroup's half of the keys."""
    dq, hidden = wgmma.new_accumulator(WGMMA_M), for_one_step(0)
    for group in gl.static_range(2):
        keys = resident_tile(pipes, 0, hidden, group, CONFIG)[0].slice(WARPGROUP * WGMMA_M, WGMMA_M, 1)
        dscores = outputs.dscores.index(2 * (count & 1) + group).permute((1, 0))
        dq = warpgroup_mma(dscores, keys, dq, use_acc=group > 0, is_async=True)
    return dq


@gluon.jit
def _stage(dq: gl.tensor, count: gl.tensor, outputs: Outputs, WARPGROUP: gl.constexpr) -> None:
    """Writes half a tile of dQ to shared memory, once the writer has taken the `count` halves before it."""
    pipeline.producer_acquire(outputs.staged[WARPGROUP], count)
    outputs.staging.index(WARPGROUP).store(dq)


@gluon.jit
def _commit(is_wanted: gl.tensor, outputs: Outputs, WARPGROUP: gl.constexpr) -> None:
    """Hands the staged half to this warpgroup's writer."""
    fence_async_shared()
    pipeline.warp_commit(outputs.staged[WARPGROUP], 0, is_wanted)


@gluon.jit
def _step(
    accs: gl.tuple,
    pipes: Pipelines,
    inputs: Inputs,
    work: WorkTile,
    count: gl.tensor,
    has_previous: gl.tensor,
    outputs: Outputs,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Adds one tile of queries to `accs`, which is (dk, dv), and computes the previous tile's dQ.

    That delay lets one warpgroup run ahead of the other. A tile row's first step discards its dQ.
    """
    hidden = for_one_step(0)
    resident = [resident_tile(pipes, index, hidden, WARPGROUP, CONFIG) for index in (0, 1)]
    slot, weights, dscores = recompute(resident, (), pipes, inputs, work, count, CALL, CONFIG)
    q, dout = chunks.slot_of(pipes.streamed_tiles[0], slot), chunks.slot_of(pipes.streamed_tiles[1], slot)
    dv = chunks.issue_accumulate(accs[1:], weights, dout, CALL.v)
    pipeline.consumer_wait(outputs.exchange, count - 1, count > 0)
    dq = _issue_dq(pipes, count - 1, outputs, WARPGROUP, CONFIG)
    outputs.dscores.index(2 * (count & 1) + WARPGROUP).store(dscores.to(outputs.dscores.dtype))
    dk = chunks.issue_accumulate(accs[:1], dscores, q, CALL.k)
    _stage(warpgroup_mma_wait(1, (dq,)), count - has_previous.to(gl.int32), outputs, WARPGROUP)
    _commit(has_previous, outputs, WARPGROUP)
    pipeline.warp_commit(outputs.exchange, count & 1)
    accs = warpgroup_mma_wait(0, dk + dv)
    pipeline.consumer_release(pipes.streamed, slot)
    return accs


@gluon.jit
def _writer_warp(
    pipes: Pipelines, outputs: Outputs, HALF: gl.constexpr, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Adds each staged half to dQ when its turn has come. The first tile row stores instead, so dQ needs no zeros."""
    QUERY_TILES: gl.constexpr = (CALL.q.length + CONFIG.block_n - 1) // CONFIG.block_n
    turns_ptr = outputs.counters_ptr + 2 + CALL.schedule.matrices * CALL.schedule.tile_rows
    staging = outputs.staging.index(HALF).reinterpret(gl.float32, outputs.dq.block_shape, outputs.dq.layout)
    count, rows_done = 0, 0
    work = next_work_tile(pipes, rows_done, 0, CONFIG)
    while work.work_index >= 0:
        for _ in range(work.steps):
            step = read_step(pipes, pipeline.consumer_wait(pipes.streamed, count), CONFIG)
            pipeline.consumer_release(pipes.streamed, pipeline.stage_of(pipes.streamed, count))
            box = (step.batch_head * QUERY_TILES + step.n_start // CONFIG.block_n) * 2 + HALF
            turn = work.start // CONFIG.block_m - gl.maximum(step.n_start + CONFIG.diagonals[0], 0) // CONFIG.block_m
            _wait_until(turns_ptr + box, turn if CONFIG.reproducible else gl.minimum(turn, 1))
            pipeline.consumer_wait(outputs.staged[HALF], count)
            if turn == 0:
                tma.async_store(outputs.dq, (box, 0, 0), staging)
            else:
                tma.async_atomic_add(outputs.dq, (box, 0, 0), staging)
            tma.store_wait(0)
            pipeline.consumer_release(outputs.staged[HALF], 0)
            if CONFIG.reproducible or turn == 0:
                emit("cp.async.bulk.wait_group 0; fence.proxy.async.global;")  # `store_wait` awaits only the reads.
                gl.atomic_add(turns_ptr + box, 1, sem="release")
            count += 1
        rows_done += 1
        work = next_work_tile(pipes, rows_done, 0, CONFIG)


@gluon.jit
def _wait_until(counter_ptr: gl.tensor, least: gl.tensor) -> None:
    """Spins until a counter in global memory has reached `least`. Later TMA stores come after those that it counts."""
    PTX: gl.constexpr = """{ .reg .pred early; again: ld.acquire.gpu.global.b32 $0, [$1];
    setp.lt.s32 early, $0, $2; @early bra again; fence.proxy.async.global; }"""
    gl.inline_asm_elementwise(PTX, "=&r,l,r", [counter_ptr, least], gl.int32, is_pure=False, pack=1)
