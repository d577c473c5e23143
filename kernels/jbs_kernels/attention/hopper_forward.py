"""Attention's forward pass. Each warpgroup holds 64 queries of a line, and all meet the same keys.

A step starts two products, its own scores and the last step's weights times their values, and works out
the softmax while they run. That holds across lines too: the first step of a line finishes the one before.

The queries stay in registers. The fault of ptxas that `backward` names cannot give those to the weights, since
both products are in flight together. A test reads the machine code to be sure.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention.forward import finish, from_base_2, weigh
from jbs_kernels.attention.hopper_mask import masked, place_of, report_nan
from jbs_kernels.attention.hopper_producer import Feed, Job, Step, corner, next_job, own_tile, run, step_in
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import store_per_query
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M

# A row's peak follows only scores that pass it by this many powers of 2, so that most steps rescale nothing.
# A weight that dwarfs the others is still exactly 1.
SLACK = gl.constexpr(2)


@gluon.jit
def hopper_attention_kernel(
    given: gl.tuple,
    own: gl.tuple,
    other: gl.tuple,
    tickets_ptr: gl.tensor,
    results: gl.tuple,
    peak_ptr: gl.tensor,
    total_ptr: gl.tensor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    extras = tickets_ptr, results[0], wgmma.new_tiles(CONFIG.block_m // WGMMA_M, results[0]), peak_ptr, total_ptr
    run(_attend, given, own, other, tickets_ptr, extras, CALL, CONFIG)


@gluon.jit
def _attend(
    feed: Feed, inputs: Inputs, extras: gl.tuple, GROUP: gl.constexpr, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """The first step has no values to add and the last has no keys. They multiply whatever is there, and drop it."""
    none = gl.zeros([WGMMA_M], gl.float32, gl.SliceLayout(1, wgmma.accumulator_layout(CONFIG.block_n)))
    weights = wgmma.pack_operand(wgmma.as_operand(wgmma.new_accumulator(CONFIG.block_n), feed.other_tiles[1].index(0)))
    mixed, peak, total = wgmma.new_accumulator(CALL.v.padded), none, none
    count, lines = 0, 0
    last = Job(lines, lines, lines, lines)
    if GROUP == 1:
        pipeline.ping_pong_arrive(GROUP)
    while last.ticket >= 0:
        job = next_job(feed, lines, GROUP)
        slot = pipeline.consumer_wait(feed.own, lines, job.ticket >= 0)
        q = own_tile(feed, 0, slot, GROUP, CONFIG).load(wgmma.operand_layout(CONFIG.block_n))
        pipeline.consumer_release(feed.own, slot)
        work = q, feed, inputs, job
        state = mixed, weights, none - float("inf"), none
        mixed, weights, _, first_peak, first_total = _step(
            state, work, count, job.ticket >= 0, lines > 0, GROUP, CALL, CONFIG
        )
        if lines > 0:
            _store((mixed, peak, total), inputs, last, extras, GROUP, CALL)
        mixed, peak, total = wgmma.new_accumulator(CALL.v.padded), first_peak, first_total
        for step in range(count + 1, count + job.steps):
            mixed, weights, shrink, peak, total = _step(
                (mixed, weights, peak, total), work, step, True, True, GROUP, CALL, CONFIG
            )
            mixed = wgmma.rescaled(mixed, shrink)
        count += gl.maximum(job.steps, 1)
        lines += 1
        last = job
    tma.store_wait(0)


@gluon.jit
def _step(
    state: gl.tuple,
    work: gl.tuple,
    count: gl.tensor,
    has_keys: gl.tensor,
    has_values: gl.tensor,
    GROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    mixed, weights, peak, total = state
    q, feed, inputs, job = work
    k_slot = pipeline.consumer_wait(feed.other, count, has_keys)
    step = step_in(feed, k_slot)
    if CONFIG.block_m > WGMMA_M:
        pipeline.ping_pong_wait(GROUP)
    scores = wgmma.issue_a_bt(q, feed.other_tiles[0].index(k_slot))
    v_slot = pipeline.consumer_wait(feed.second, count - 1, has_values)
    v = feed.other_tiles[1].index(v_slot)
    mixed = warpgroup_mma(wgmma.unpack_operand(weights, v), v, mixed, is_async=True)
    if CONFIG.block_m > WGMMA_M:
        pipeline.ping_pong_arrive(GROUP)

    scores = warpgroup_mma_wait(1, (scores,))
    pipeline.consumer_release(feed.other, k_slot)
    scores = masked(scores, inputs, job, Step(step.number, step.position, step.is_masked & has_keys), CALL)
    exact, shrink, peak, total = weigh(scores, peak, total, CALL.fixed_scale, SLACK)
    pipeline.hold_order(feed.second, count - 1, has_values)
    mixed = warpgroup_mma_wait(0, (mixed,))
    pipeline.consumer_release(feed.second, v_slot, has_values)
    return mixed, wgmma.pack_operand(wgmma.as_operand(exact, v)), shrink, peak, total


@gluon.jit
def _store(
    state: gl.tuple, inputs: Inputs, job: Job, extras: gl.tuple, GROUP: gl.constexpr, CALL: gl.constexpr
) -> None:
    tickets_ptr, out, staging, peak_ptr, total_ptr = extras
    mixed, peak, total = state
    peak = wgmma.per_row_like(gl.where(job.steps > 0, peak, float("-inf")), mixed)
    total = wgmma.per_row_like(gl.where(job.steps > 0, total, 0.0), mixed)
    place = place_of(job, job.matrix, 0, CALL.v.padded, CALL)
    values, peak, total = finish(from_base_2((mixed, peak, total)), inputs, place, 0, CALL)
    tma.store_wait(0)
    wgmma.tma_store(out, corner(CALL.results[0], job.matrix, job.start), staging.index(GROUP), values)
    # Without their axis of 1, or a thread would write each of them once for every column that it holds.
    rows = gl.max(place.rows, 1)
    store_per_query(peak_ptr, job.matrix, rows, gl.max(peak, 1), CALL)
    store_per_query(total_ptr, job.matrix, rows, gl.max(total, 1), CALL)
    report_nan(values, tickets_ptr, job)
