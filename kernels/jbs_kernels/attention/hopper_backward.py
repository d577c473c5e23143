"""FlashAttention's deterministic backward pass on Hopper, as two warp-specialised persistent kernels.

As in `jbs_kernels.attention.backward`, the dQ kernel and the dK/dV kernel mirror each other. Each consumer warpgroup
holds 64 tokens of a tile row, and all of them read the same streamed tiles. The resident tiles stay in shared memory,
since they are no faster in registers. Unless the config `stores_directly`, the epilogue stages its results there.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jbs_kernels.attention import hopper_chunks as chunks
from jbs_kernels.attention.backward import scaled_gradient
from jbs_kernels.attention.hopper_backward_paired import new_channel, paired_consumer
from jbs_kernels.attention.hopper_mask import report_nan
from jbs_kernels.attention.hopper_producer import (
    Pipelines,
    WorkTile,
    for_one_step,
    next_work_tile,
    resident_tile,
    run_warps,
)
from jbs_kernels.attention.hopper_recompute import (
    LSE,
    compute_delta,
    issue_recompute,
    recompute,
    resident_statistic,
)
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.hopper import pipeline


@gluon.jit
def hopper_attention_dq_kernel(
    raw_inputs: gl.tuple,
    resident: gl.tuple,
    streamed: gl.tuple,
    counters_ptr: gl.tensor,
    results: gl.tuple,
    out_ptr: gl.tensor,
    delta_ptr: gl.tensor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Computes dQ, and also `delta`, which it writes to `delta_ptr`.

    In the place of `delta`, its second statistic is `dlse`, the cotangent of the log-sum-exp.
    """
    outputs = counters_ptr, results, (out_ptr, delta_ptr)
    if CONFIG.is_paired:
        channels = new_channel(1, CONFIG), new_channel(1, CONFIG)
        run_warps(paired_consumer, raw_inputs, resident, streamed, counters_ptr, outputs + (channels,), CALL, CONFIG)
    else:
        run_warps(_consumer, raw_inputs, resident, streamed, counters_ptr, outputs, CALL, CONFIG)


@gluon.jit
def hopper_attention_dkv_kernel(
    raw_inputs: gl.tuple,
    resident: gl.tuple,
    streamed: gl.tuple,
    counters_ptr: gl.tensor,
    results: gl.tuple,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Computes dK and dV. The queries' lse and `delta` are streamed along with q and dout."""
    outputs = counters_ptr, results, ()
    if CONFIG.is_paired:
        channels = (new_channel(2, CONFIG),)
        run_warps(paired_consumer, raw_inputs, resident, streamed, counters_ptr, outputs + (channels,), CALL, CONFIG)
    else:
        run_warps(_consumer, raw_inputs, resident, streamed, counters_ptr, outputs, CALL, CONFIG)


@gluon.jit
def _consumer(
    pipes: Pipelines,
    inputs: Inputs,
    outputs: gl.tuple,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """A consumer warpgroup's loop over work tiles.

    `outputs` is (counters_ptr, the results, the dQ kernel's (out_ptr, delta_ptr)).
    """
    counters_ptr, results, delta_pointers = outputs
    count, rows_done = 0, 0
    work = next_work_tile(pipes, rows_done, WARPGROUP, CONFIG)
    while work.work_index >= 0:
        statistics: gl.tuple = ()
        if not CALL.schedule.kv_major:
            lse = resident_statistic(inputs, work, LSE, CALL, CONFIG)
            statistics = lse, compute_delta(inputs, work, lse, delta_pointers, CALL, CONFIG)
        slot = pipeline.consumer_wait(pipes.resident, rows_done)
        accs = [chunks.zero_sums(tiles) for tiles in pipes.streamed_tiles[: len(results)]]
        for step in range(count, count + work.steps):
            hidden = for_one_step(slot)
            resident = [resident_tile(pipes, index, hidden, WARPGROUP, CONFIG) for index in (0, 1)]
            accs = _step(accs, resident, statistics, pipes, inputs, work, step, CALL, CONFIG)
            if not CONFIG.stores_directly and step == count:
                _release_previous(pipes, rows_done)
        if CONFIG.stores_directly:
            pipeline.consumer_release(pipes.resident, slot)
        elif work.steps == 0:
            _release_previous(pipes, rows_done)
        for index in gl.static_range(len(accs)):
            gradient = [scaled_gradient(chunk, index, inputs, work.matrix, CALL) for chunk in accs[index]]
            staging = resident_tile(pipes, index, slot, WARPGROUP, CONFIG)
            chunks.store_chunks(
                gradient, results[index], staging, CALL.results[index], (work.matrix, work.start, 0), CONFIG
            )
            report_nan(accs[index], counters_ptr, work, CONFIG)
        count += work.steps
        rows_done += 1
        work = next_work_tile(pipes, rows_done, WARPGROUP, CONFIG)
    tma.store_wait(0)


@gluon.jit
def _release_previous(pipes: Pipelines, rows_done: gl.tensor) -> None:
    """Releases the previous tile row's resident slot, once the TMA stores of its results have read it."""
    tma.store_wait(0)
    pipeline.consumer_release(pipes.resident, pipeline.stage_of(pipes.resident, rows_done - 1), rows_done > 0)


@gluon.jit
def _step(
    accs: gl.tuple,
    resident: gl.tuple,
    statistics: gl.tuple,
    pipes: Pipelines,
    inputs: Inputs,
    work: WorkTile,
    count: gl.tensor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Adds one streamed tile's contribution to `accs`, which is (dq,) or (dk, dv)."""
    issued = issue_recompute(resident, pipes, count, CALL)
    slot, weights, dscores = recompute(issued, statistics, pipes, inputs, work, count, CALL, CONFIG)
    dv: gl.tuple = ()
    if CALL.schedule.kv_major:
        dv = chunks.issue_accumulate(accs[1], weights, chunks.slot_of(pipes.streamed_tiles[1], slot), CALL.v)
    sums = chunks.wait_for(
        chunks.issue_accumulate(accs[0], dscores, chunks.slot_of(pipes.streamed_tiles[0], slot), CALL.k) + dv
    )
    pipeline.consumer_release(pipes.streamed, slot)
    return (sums[: len(accs[0])], sums[len(accs[0]) :])[: len(accs)]
