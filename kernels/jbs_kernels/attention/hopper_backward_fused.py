"""All three of attention's gradients in one pass over lines of keys, with five products a tile in place of seven.

The two warpgroups put their gradients of the scores into shared memory. Each then multiplies the whole tile by
half the features of the keys, and adds that to the queries' float32 gradient with an atomic TMA store. Programs
add in any order, so the last bits vary. Both head sizes are padded to 128, and a step is 64 queries.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention.backward import scaled
from jbs_kernels.attention.hopper_backward import own_pair, recompute, start_adding
from jbs_kernels.attention.hopper_producer import Feed, Job, corner, next_job, own_tile, run, step_in
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M


@gluon.jit
def hopper_attention_dqkv_kernel(
    given: gl.tuple,
    own: gl.tuple,
    other: gl.tuple,
    tickets_ptr: gl.tensor,
    results: gl.tuple,
    dq: tma.tensor_descriptor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """`dq` must hold zeros, and is left without the scale."""
    exchange = gl.allocate_shared_memory(own[0].dtype, [4, WGMMA_M, CONFIG.block_n], gl.NVMMASharedLayout(128, 16))
    run(_sum_lines, given, own, other, tickets_ptr, (results, dq, wgmma.new_tiles(2, dq), exchange), CALL, CONFIG)


@gluon.jit
def _sum_lines(
    feed: Feed, inputs: Inputs, extras: gl.tuple, GROUP: gl.constexpr, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    count, lines = 0, 0
    job = next_job(feed, lines, GROUP)
    while job.ticket >= 0:
        sums = wgmma.new_accumulator(CALL.k.padded), wgmma.new_accumulator(CALL.v.padded)
        pipeline.consumer_wait(feed.own, lines)
        for step in range(count, count + job.steps):
            sums = _step(sums, feed, inputs, job, step, extras, GROUP, CALL, CONFIG)
        pipeline.consumer_release(feed.own, 0)
        like = own_tile(feed, 0, 0, GROUP, CONFIG)
        staging = extras[2].index(GROUP)._reinterpret(like.dtype, like.shape, like.layout)
        for index in gl.static_range(2):
            tma.store_wait(0)
            at = corner(CALL.results[index], job.matrix, job.start)
            wgmma.tma_store(extras[0][index], at, staging, scaled(sums, index, inputs, job.matrix, CALL))
        count += job.steps
        lines += 1
        job = next_job(feed, lines, GROUP)
    tma.store_wait(0)


@gluon.jit
def _step(
    sums: gl.tuple,
    feed: Feed,
    inputs: Inputs,
    job: Job,
    count: gl.tensor,
    extras: gl.tuple,
    GROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    _, dq, staging, exchange = extras
    held = own_pair(feed, 0, GROUP, CONFIG)
    slot, weights, to_scores = recompute(held, feed, inputs, job, count, CALL)
    dv = start_adding(sums[1], weights, feed.other_tiles[1].index(slot))
    pair = 2 * (count & 1)  # The other warpgroup may still be reading the last step's pair.
    exchange.index(pair + GROUP).store(to_scores.to(exchange.dtype))
    fence_async_shared()
    tma.store_wait(0)
    pipeline.sync_warpgroups()

    share = wgmma.new_accumulator(WGMMA_M)
    for group in gl.static_range(2):
        keys = own_tile(feed, 0, 0, group, CONFIG).slice(GROUP * WGMMA_M, WGMMA_M, 1)
        share = warpgroup_mma(
            exchange.index(pair + group).permute((1, 0)), keys, share, use_acc=group > 0, is_async=True
        )
    dk = start_adding(sums[0], to_scores, feed.other_tiles[0].index(slot))
    staging.index(GROUP).store(warpgroup_mma_wait(1, (share,)))
    fence_async_shared()
    step = step_in(feed, slot)
    at = corner(CALL.q, step.number, step.position)
    tma.async_atomic_add(dq, (at[0], at[1], at[2], GROUP * WGMMA_M), staging.index(GROUP))
    sums = warpgroup_mma_wait(0, (dk, dv))
    pipeline.consumer_release(feed.other, slot)
    return sums
