"""Attention's gradients, in a fixed order. Each warpgroup holds 64 tokens of a line, and all meet the same tiles.

As in `jbs_kernels.attention.backward`, the kernels for the queries and for the keys mirror each other.
A line's results leave through the shared memory that its own tokens came in.

The own tokens must stay in shared memory. Held in registers they are no faster, and ptxas 12.9 and 13.0
overwrite them with the next product's operand where the two products have one shape, as with a head size of 64.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention.backward import scaled
from jbs_kernels.attention.hopper_mask import masked, report_nan
from jbs_kernels.attention.hopper_producer import Feed, Job, corner, next_job, own_tile, run, step_in
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import matrix_of, per_token, store_per_query, tile_offsets
from jbs_kernels.common.constants import LOG2_E
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M


@gluon.jit
def hopper_attention_dq_kernel(
    given: gl.tuple,
    own: gl.tuple,
    other: gl.tuple,
    tickets_ptr: gl.tensor,
    results: gl.tuple,
    out_ptr: gl.tensor,
    mean_ptr: gl.tensor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Its second statistic is the log-sum-exp's cotangent. From that and the output it works out the mean."""
    run(_sum_lines, given, own, other, tickets_ptr, (tickets_ptr, results, out_ptr, mean_ptr), CALL, CONFIG)


@gluon.jit
def hopper_attention_dkv_kernel(
    given: gl.tuple,
    own: gl.tuple,
    other: gl.tuple,
    tickets_ptr: gl.tensor,
    results: gl.tuple,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    run(_sum_lines, given, own, other, tickets_ptr, (tickets_ptr, results), CALL, CONFIG)


@gluon.jit
def _sum_lines(
    feed: Feed, inputs: Inputs, extras: gl.tuple, GROUP: gl.constexpr, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    count, lines = 0, 0
    job = next_job(feed, lines, GROUP)
    while job.ticket >= 0:
        slot = pipeline.consumer_wait(feed.own, lines)
        own = own_tile(feed, 0, slot, GROUP, CONFIG), own_tile(feed, 1, slot, GROUP, CONFIG)
        sums: gl.tuple = (wgmma.new_accumulator(CALL.k.padded),)
        statistics: gl.tuple = ()
        if CALL.schedule.flipped:
            sums = sums + (wgmma.new_accumulator(CALL.v.padded),)
        else:
            statistics = _statistics(inputs, job, own[1], extras[2], extras[3], CALL, CONFIG)
        for step in range(count, count + job.steps):
            sums = _step(sums, own_pair(feed, slot, GROUP, CONFIG) + statistics, feed, inputs, job, step, CALL)
            if step == count:
                _retire(feed, lines)
        if job.steps == 0:
            _retire(feed, lines)
        for index in gl.static_range(len(sums)):
            at = corner(CALL.results[index], job.matrix, job.start)
            wgmma.tma_store(extras[1][index], at, own[index], scaled(sums, index, inputs, job.matrix, CALL))
            report_nan(sums[index], extras[0], job)
        count += job.steps
        lines += 1
        job = next_job(feed, lines, GROUP)
    tma.store_wait(0)


@gluon.jit
def own_pair(feed: Feed, slot: gl.tensor, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The own tiles for one step. The slot is hidden, or LLVM would keep 16 addresses in registers all along a line."""
    slot = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [slot], gl.int32, False, 1)
    return own_tile(feed, 0, slot, GROUP, CONFIG), own_tile(feed, 1, slot, GROUP, CONFIG)


@gluon.jit
def _retire(feed: Feed, lines: gl.tensor) -> None:
    """Gives back the last line's slot, once its results have left it."""
    tma.store_wait(0)
    pipeline.consumer_release(feed.own, pipeline.stage_of(feed.own, lines - 1), lines > 0)


@gluon.jit
def _statistics(
    inputs: Inputs,
    job: Job,
    g: gl.shared_memory_descriptor,
    out_ptr: gl.tensor,
    mean_ptr: gl.tensor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """The queries' log-sum-exp in base 2 and their mean, which is also written out. See `Statistics`."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, wgmma.accumulator_layout(CONFIG.block_n))
    WIDE: gl.constexpr = gl.BlockedLayout([2, 8], [8, 4], [4, 1], [1, 0])
    rows = job.start + gl.arange(0, WGMMA_M, BY_ROW)
    lse = per_token(matrix_of(inputs.statistics[3], CALL.statistics[3], job.matrix, CALL.q.length), CALL.q, rows)
    to_lse = per_token(matrix_of(inputs.statistics[1], CALL.statistics[1], job.matrix, CALL.q.length), CALL.q, rows)
    tokens = job.start + gl.arange(0, WGMMA_M, gl.SliceLayout(1, WIDE))[:, None]
    features = gl.arange(0, CALL.g.padded, gl.SliceLayout(0, WIDE))[None, :]
    offsets, exists = tile_offsets(CALL.g, job.matrix, tokens, features)
    out = gl.load(out_ptr + offsets, mask=exists, other=0.0).to(gl.float32)
    mean = gl.sum(out * g.load(WIDE).to(gl.float32), 1)
    if CALL.sinks is not None:  # Only its output of 0 shows that a query sees nothing, and its cotangent may be NaN.
        mean = gl.where(gl.max(gl.abs(out), 1) == 0.0, 0.0, mean)
    mean = gl.where(lse == float("inf"), 0.0, gl.convert_layout(mean, BY_ROW) - to_lse)
    store_per_query(mean_ptr, job.matrix, rows, mean, CALL)
    return lse[:, None], mean[:, None]


@gluon.jit
def recompute(held: gl.tuple, feed: Feed, inputs: Inputs, job: Job, count: gl.tensor, CALL: gl.constexpr) -> gl.tuple:
    """A step's slot, its weights, and the gradient of its scores. `held` is the own tiles, and a query's statistics."""
    FLIPPED: gl.constexpr = CALL.schedule.flipped
    slot = pipeline.consumer_wait(feed.other, count)
    scores = wgmma.issue_a_bt(held[0], feed.other_tiles[0].index(slot))
    to_weights = wgmma.issue_a_bt(held[1], feed.other_tiles[1].index(slot))
    step = step_in(feed, slot)
    scores = masked(warpgroup_mma_wait(1, (scores,)), inputs, job, step, CALL)
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, scores.type.layout)
    lse = feed.other_tiles[2].index(2 * slot).load(BY_COLUMN)[None, :] if FLIPPED else held[2]
    weights = gl.exp2(scores * (CALL.fixed_scale * LOG2_E) - lse)
    mean = feed.other_tiles[2].index(2 * slot + 1).load(BY_COLUMN)[None, :] if FLIPPED else held[3]
    pipeline.hold_order(feed.other, count)
    return slot, weights, weights * (warpgroup_mma_wait(0, (to_weights,)) - mean)


@gluon.jit
def start_adding(sums: gl.tensor, left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(wgmma.as_operand(left, right), right, sums, is_async=True)


@gluon.jit
def _step(
    sums: gl.tuple, held: gl.tuple, feed: Feed, inputs: Inputs, job: Job, count: gl.tensor, CALL: gl.constexpr
) -> gl.tuple:
    slot, weights, to_scores = recompute(held, feed, inputs, job, count, CALL)
    if CALL.schedule.flipped:
        dv = start_adding(sums[1], weights, feed.other_tiles[1].index(slot))
        sums = warpgroup_mma_wait(0, (start_adding(sums[0], to_scores, feed.other_tiles[0].index(slot)), dv))
    else:
        sums = (warpgroup_mma_wait(0, (start_adding(sums[0], to_scores, feed.other_tiles[0].index(slot)),)),)
    pipeline.consumer_release(feed.other, slot)
    return sums
