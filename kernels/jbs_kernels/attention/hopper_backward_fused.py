"""FlashAttention's fused backward pass on Hopper: dQ, dK and dV from one kv_major kernel with atomic adds.

It takes five matmuls for each tile, where the two deterministic kernels take seven. Both consumer warpgroups write
their gradients of the scores to shared memory. Each then multiplies that whole tile by one half of the keys'
`head_dim`, and adds the result to a float32 dQ with an atomic TMA store. Programs add in any order, so the last bits of
dQ vary.

Both head dimensions are padded to 128, and a step covers 64 queries.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention.backward import scaled_gradient
from jbs_kernels.attention.hopper_backward import issue_accumulate, recompute, resident_pair
from jbs_kernels.attention.hopper_producer import (
    Pipelines,
    WorkTile,
    next_work_tile,
    read_step,
    resident_tile,
    run_warps,
    tma_coords,
)
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M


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
    """Writes dK and dV to `results`, and adds to `dq`. The caller zeroes `dq` first, and scales it afterwards."""
    dscores_smem = gl.allocate_shared_memory(
        resident[0].dtype, [4, WGMMA_M, CONFIG.block_n], gl.NVMMASharedLayout(128, 16)
    )
    run_warps(
        _consumer,
        raw_inputs,
        resident,
        streamed,
        counters_ptr,
        (results, dq, wgmma.new_tiles(2, dq), dscores_smem),
        CALL,
        CONFIG,
    )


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

    `outputs` is (the descriptors of dk and dv, that of dq, a staging tile for each warpgroup, `dscores_smem`).
    """
    count, rows_done = 0, 0
    work = next_work_tile(pipes, rows_done, WARPGROUP)
    while work.work_index >= 0:
        accs = wgmma.new_accumulator(CALL.k.padded_dim), wgmma.new_accumulator(CALL.v.padded_dim)
        pipeline.consumer_wait(pipes.resident, rows_done)
        for step in range(count, count + work.steps):
            accs = _step(accs, pipes, inputs, work, step, outputs, WARPGROUP, CALL, CONFIG)
        pipeline.consumer_release(pipes.resident, 0)
        like = resident_tile(pipes, 0, 0, WARPGROUP, CONFIG)
        staging = outputs[2].index(WARPGROUP).reinterpret(like.dtype, like.shape, like.layout)
        for index in gl.static_range(2):
            tma.store_wait(0)
            tma_at = tma_coords(CALL.results[index], work.matrix, work.start)
            wgmma.tma_store(outputs[0][index], tma_at, staging, scaled_gradient(accs, index, inputs, work.matrix, CALL))
        count += work.steps
        rows_done += 1
        work = next_work_tile(pipes, rows_done, WARPGROUP)
    tma.store_wait(0)


@gluon.jit
def _step(
    accs: gl.tuple,
    pipes: Pipelines,
    inputs: Inputs,
    work: WorkTile,
    count: gl.tensor,
    outputs: gl.tuple,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Adds one tile of queries to `accs`, which is (dk, dv), and adds this warpgroup's half of their dQ to memory."""
    _, dq, staging, dscores_smem = outputs
    resident = resident_pair(pipes, 0, WARPGROUP, CONFIG)
    slot, weights, dscores = recompute(resident, pipes, inputs, work, count, CALL)
    dv = issue_accumulate(accs[1], weights, pipes.streamed_tiles[1].index(slot))
    pair = 2 * (count & 1)  # The other warpgroup may still be reading the last step's pair.
    dscores_smem.index(pair + WARPGROUP).store(dscores.to(dscores_smem.dtype))
    fence_async_shared()
    tma.store_wait(0)
    pipeline.sync_warpgroups()

    dq_acc = wgmma.new_accumulator(WGMMA_M)
    for warpgroup in gl.static_range(2):
        keys = resident_tile(pipes, 0, 0, warpgroup, CONFIG).slice(WARPGROUP * WGMMA_M, WGMMA_M, 1)
        dq_acc = warpgroup_mma(
            dscores_smem.index(pair + warpgroup).permute((1, 0)), keys, dq_acc, use_acc=warpgroup > 0, is_async=True
        )
    dk = issue_accumulate(accs[0], dscores, pipes.streamed_tiles[0].index(slot))
    staging.index(WARPGROUP).store(warpgroup_mma_wait(1, (dq_acc,)))
    fence_async_shared()
    step = read_step(pipes, slot)
    tma_at = tma_coords(CALL.q, step.batch_head, step.n_start)
    tma.async_atomic_add(dq, (tma_at[0], tma_at[1], tma_at[2], WARPGROUP * WGMMA_M), staging.index(WARPGROUP))
    accs = warpgroup_mma_wait(0, (dk, dv))
    pipeline.consumer_release(pipes.streamed, slot)
    return accs
