"""FlashAttention's deterministic backward pass on Hopper, as two warp-specialised persistent kernels.

As in `jbs_kernels.attention.backward`, the dQ kernel and the dK/dV kernel mirror each other. Each consumer warpgroup
holds 64 tokens of a tile row, and all of them read the same streamed tiles. The epilogue stages its results in the
shared memory that held the resident tiles.

The resident tiles must stay in shared memory. They are no faster in registers, and there ptxas 12.9 and 13.0 overwrite
them with the next WGMMA's operand when the two WGMMAs have the same shape, as with a `head_dim` of 64.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention.backward import scaled_gradient, through_score_function
from jbs_kernels.attention.hopper_mask import apply_mask, function_values, report_nan, select, step_coords
from jbs_kernels.attention.hopper_producer import (
    Pipelines,
    WorkTile,
    next_work_tile,
    read_step,
    resident_tile,
    run_warps,
    tma_coords,
)
from jbs_kernels.attention.scores import run, score_function
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import matrix_of, per_token, store_per_query, tile_offsets
from jbs_kernels.common.constants import LOG2_E
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M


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
    run_warps(
        _consumer,
        raw_inputs,
        resident,
        streamed,
        counters_ptr,
        (counters_ptr, results, out_ptr, delta_ptr),
        CALL,
        CONFIG,
    )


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
    run_warps(_consumer, raw_inputs, resident, streamed, counters_ptr, (counters_ptr, results), CALL, CONFIG)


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

    `outputs` is (counters_ptr, the results' descriptors), followed in the dQ kernel by (out_ptr, delta_ptr).
    """
    count, rows_done = 0, 0
    work = next_work_tile(pipes, rows_done, WARPGROUP)
    while work.work_index >= 0:
        slot = pipeline.consumer_wait(pipes.resident, rows_done)
        resident = resident_tile(pipes, 0, slot, WARPGROUP, CONFIG), resident_tile(pipes, 1, slot, WARPGROUP, CONFIG)
        accs: gl.tuple = (wgmma.new_accumulator(CALL.k.padded_dim),)
        statistics: gl.tuple = ()
        if CALL.schedule.kv_major:
            accs = accs + (wgmma.new_accumulator(CALL.v.padded_dim),)
        else:
            statistics = _statistics(inputs, work, resident[1], outputs[2], outputs[3], CALL, CONFIG)
        for step in range(count, count + work.steps):
            accs = _step(
                accs, resident_pair(pipes, slot, WARPGROUP, CONFIG) + statistics, pipes, inputs, work, step, CALL
            )
            if step == count:
                _release_previous(pipes, rows_done)
        if work.steps == 0:
            _release_previous(pipes, rows_done)
        for index in gl.static_range(len(accs)):
            tma_at = tma_coords(CALL.results[index], work.matrix, work.start)
            wgmma.tma_store(
                outputs[1][index], tma_at, resident[index], scaled_gradient(accs, index, inputs, work.matrix, CALL)
            )
            report_nan(accs[index], outputs[0], work)
        count += work.steps
        rows_done += 1
        work = next_work_tile(pipes, rows_done, WARPGROUP)
    tma.store_wait(0)


@gluon.jit
def resident_pair(pipes: Pipelines, slot: gl.tensor, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The two resident tiles, for one step.

    The opaque `mov` hides the slot from LLVM, which would otherwise keep 16 addresses in registers for a whole tile
    row.
    """
    slot = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [slot], gl.int32, False, 1)
    return resident_tile(pipes, 0, slot, WARPGROUP, CONFIG), resident_tile(pipes, 1, slot, WARPGROUP, CONFIG)


@gluon.jit
def _release_previous(pipes: Pipelines, rows_done: gl.tensor) -> None:
    """Releases the previous tile row's resident slot, once the TMA stores of its results have read it."""
    tma.store_wait(0)
    pipeline.consumer_release(pipes.resident, pipeline.stage_of(pipes.resident, rows_done - 1), rows_done > 0)


@gluon.jit
def _statistics(
    inputs: Inputs,
    work: WorkTile,
    dout: gl.shared_memory_descriptor,
    out_ptr: gl.tensor,
    delta_ptr: gl.tensor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Returns the queries' lse in base 2 and their `delta`, each `[64, 1]`, and stores `delta`.

    `delta` is `sum(out * dout) - dlse`: see `jbs.ops.attention.problem.Statistics`.
    """
    BY_ROW: gl.constexpr = gl.SliceLayout(1, wgmma.accumulator_layout(CONFIG.block_n))
    WIDE: gl.constexpr = gl.BlockedLayout([2, 8], [8, 4], [4, 1], [1, 0])
    rows = work.start + gl.arange(0, WGMMA_M, BY_ROW)
    # Statistic 3 is the lse in base 2, and statistic 1 is dlse.
    lse = per_token(matrix_of(inputs.statistics[3], CALL.statistics[3], work.matrix, CALL.q.length), CALL.q, rows)
    dlse = per_token(matrix_of(inputs.statistics[1], CALL.statistics[1], work.matrix, CALL.q.length), CALL.q, rows)
    tokens = work.start + gl.arange(0, WGMMA_M, gl.SliceLayout(1, WIDE))[:, None]
    dims = gl.arange(0, CALL.dout.padded_dim, gl.SliceLayout(0, WIDE))[None, :]
    offsets, exists = tile_offsets(CALL.dout, work.matrix, tokens, dims)
    out = gl.load(out_ptr + offsets, mask=exists, other=0.0).to(gl.float32)
    delta = gl.sum(out * dout.load(WIDE).to(gl.float32), 1)
    # With sinks, only an output of 0 shows that a query sees no key, and its dout may be NaN.
    if CALL.sinks is not None:
        delta = gl.where(gl.max(gl.abs(out), 1) == 0.0, 0.0, delta)
    delta = gl.where(lse == float("inf"), 0.0, gl.convert_layout(delta, BY_ROW) - dlse)
    store_per_query(delta_ptr, work.matrix, rows, delta, CALL)
    return lse[:, None], delta[:, None]


@gluon.jit
def recompute(
    resident: gl.tuple, pipes: Pipelines, inputs: Inputs, work: WorkTile, count: gl.tensor, CALL: gl.constexpr
) -> gl.tuple:
    """Waits for a step's streamed tiles. Returns their slot, the kept weights, and the gradient of `q . k`.

    `resident` is (q, dout, lse, delta) or, if kv_major, (k, v).
    """
    KV_MAJOR: gl.constexpr = CALL.schedule.kv_major
    slot = pipeline.consumer_wait(pipes.streamed, count)
    scores = wgmma.issue_a_bt(resident[0], pipes.streamed_tiles[0].index(slot))
    dweights = wgmma.issue_a_bt(resident[1], pipes.streamed_tiles[1].index(slot))
    step = read_step(pipes, slot)
    coords = step_coords(work, step, pipes.streamed_tiles[0].shape[1], CALL)
    of_score, of_dropout = function_values(pipes, slot, inputs, work, coords, CALL)
    outputs = score_function(warpgroup_mma_wait(1, (scores,)), of_score, coords, CALL)
    scores = apply_mask(outputs[0], inputs, work, step, CALL)
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, scores.type.layout)
    lse = pipes.streamed_tiles[2].index(2 * slot).load(BY_COLUMN)[None, :] if KV_MAJOR else resident[2]
    weights = gl.exp2(scores * (CALL.scale * LOG2_E) - lse)
    delta = pipes.streamed_tiles[2].index(2 * slot + 1).load(BY_COLUMN)[None, :] if KV_MAJOR else resident[3]
    # While `dweights` is awaited, there are registers for little more than one float32 tile.
    is_seen, dout = scores != float("-inf"), pipes.streamed_tiles[1].index(slot)
    if CALL.dropout is None:
        factors = through_score_function(weights, outputs[1:], is_seen, CALL.guards_derivative)
        packed = wgmma.pack_operand(wgmma.as_operand(weights, dout))
        pipeline.scheduling_barrier(pipes.streamed, count)
        gradient = factors * (warpgroup_mma_wait(0, (dweights,)) - delta)
        if len(outputs) > 1:
            weights = wgmma.unpack_operand(packed, dout)
    else:
        signed = select(run(CALL.dropout, of_dropout, coords, weights)[0], weights, -weights)
        pipeline.scheduling_barrier(pipes.streamed, count)
        weights = gl.maximum(signed, 0.0)
        dscores = weights * CALL.dropout_scale * warpgroup_mma_wait(0, (dweights,)) - gl.abs(signed) * delta
        gradient = through_score_function(dscores, outputs[1:], is_seen, CALL.guards_derivative)
    return slot, weights, gradient


@gluon.jit
def issue_accumulate(acc: gl.tensor, a: gl.tensor, b: gl.shared_memory_descriptor) -> gl.tensor:
    """Issues the WGMMA `acc + a @ b`, with `a` in registers, and does not wait for it."""
    return warpgroup_mma(wgmma.as_operand(a, b), b, acc, is_async=True)


@gluon.jit
def _step(
    accs: gl.tuple,
    resident: gl.tuple,
    pipes: Pipelines,
    inputs: Inputs,
    work: WorkTile,
    count: gl.tensor,
    CALL: gl.constexpr,
) -> gl.tuple:
    """Adds one streamed tile's contribution to `accs`, which is (dq,) or (dk, dv)."""
    slot, weights, dscores = recompute(resident, pipes, inputs, work, count, CALL)
    if CALL.schedule.kv_major:
        dv = issue_accumulate(accs[1], weights, pipes.streamed_tiles[1].index(slot))
        accs = warpgroup_mma_wait(0, (issue_accumulate(accs[0], dscores, pipes.streamed_tiles[0].index(slot)), dv))
    else:
        accs = (warpgroup_mma_wait(0, (issue_accumulate(accs[0], dscores, pipes.streamed_tiles[0].index(slot)),)),)
    pipeline.consumer_release(pipes.streamed, slot)
    return accs
