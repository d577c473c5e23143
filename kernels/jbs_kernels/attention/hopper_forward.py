"""FlashAttention's forward pass on Hopper, as a warp-specialised persistent kernel.

Each consumer warpgroup holds 64 queries of a tile row, and all of them read the same tiles of keys and values. A step
issues two WGMMAs, `q @ k.T` for its own tile and `weights @ v` for the previous one, and computes the softmax while the
second runs. The overlap continues across tile rows: the first step of one finishes the one before it.

The first `held_chunks` of the queries stay in registers. The ptxas bug that `hopper_backward_paired` describes
cannot give those registers to the weights here, because both WGMMAs are in flight together. A test reads the machine
code to be sure.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from jbs_kernels.attention import hopper_chunks as chunks
from jbs_kernels.attention.forward import raise_max, weights_below
from jbs_kernels.attention.hopper_epilogue import store_results, thread_sums
from jbs_kernels.attention.hopper_latent import hand_over, new_handoff, sum_second_half
from jbs_kernels.attention.hopper_mask import apply_mask, drop, function_values, step_coords
from jbs_kernels.attention.hopper_producer import (
    Pipelines,
    Step,
    WorkTile,
    for_one_step,
    next_work_tile,
    part_of,
    read_step,
    resident_tile,
    run_warps,
)
from jbs_kernels.attention.scores import score_function
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import TileCoords
from jbs_kernels.attention.work_items import in_sequence, packed_rows, work_item
from jbs_kernels.common.constants import LOG2_E
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M

# `row_max` changes only when a score exceeds it by this many powers of 2, so that most steps do not rescale `acc`.
# A weight that dwarfs the others is still exactly 1.
RESCALE_THRESHOLD = gl.constexpr(4)
# Under a soft cap, `row_max` lags the cap by at most this many powers of 2, which bfloat16 weights have the range for.
CAP_HEADROOM = gl.constexpr(80)


@gluon.jit
def hopper_attention_kernel(
    raw_inputs: gl.tuple,
    resident: gl.tuple,
    streamed: gl.tuple,
    counters_ptr: gl.tensor,
    results: gl.tuple,
    row_max_ptr: gl.tensor,
    row_sum_ptr: gl.tensor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Computes the output, `row_max` and `row_sum`.

    `resident`, `streamed` and `results` are the TMA descriptors of (q,), (k, v) and (out,).
    """
    staging = (
        () if CONFIG.stores_directly else chunks.new_chunks(CONFIG.num_consumers, [results[0] for _ in streamed[1]])
    )
    outputs = counters_ptr, (results[0], row_max_ptr, row_sum_ptr), staging
    run_warps(_consumer, raw_inputs, resident, streamed, counters_ptr, outputs, CALL, CONFIG)


@gluon.jit
def hopper_paged_attention_kernel(
    raw_inputs: gl.tuple,
    resident: gl.tuple,
    streamed: gl.tuple,
    counters_ptr: gl.tensor,
    results: gl.tuple,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """The same for the work items of a paged cache. `results` points to (out, lse, partial results)."""
    outputs = counters_ptr, results, (), new_handoff(CONFIG) if CALL.shares_latent else ()
    run_warps(_paged_consumer, raw_inputs, resident, streamed, counters_ptr, outputs, CALL, CONFIG)


@gluon.jit
def _paged_consumer(
    pipes: Pipelines,
    inputs: Inputs,
    outputs: gl.tuple,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    if CALL.shares_latent and WARPGROUP == 1:
        sum_second_half(pipes, inputs, outputs, outputs[3], CALL, CONFIG)
    else:
        _consumer(pipes, inputs, outputs, WARPGROUP, CALL, CONFIG)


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

    The program's first step has no values to add, and its last has no keys. Those steps multiply whatever is in shared
    memory, and discard the result.
    """
    zeros = gl.zeros([WGMMA_M], gl.float32, gl.SliceLayout(1, wgmma.accumulator_layout(CONFIG.block_n)))
    weights = wgmma.pack_operand(
        wgmma.as_operand(wgmma.new_accumulator(CONFIG.block_n), pipes.streamed_tiles[1][0].index(0))
    )
    no_sums = thread_sums(wgmma.new_accumulator(CONFIG.block_n))
    acc, row_max, row_sum = chunks.zero_sums(pipes.streamed_tiles[1]), zeros, no_sums
    count, rows_done = 0, 0
    previous = WorkTile(rows_done, rows_done, rows_done, rows_done)
    if WARPGROUP == 1:
        pipeline.ping_pong_arrive(WARPGROUP)
    while previous.work_index >= 0:
        work = next_work_tile(pipes, rows_done, WARPGROUP, CONFIG)
        slot = pipeline.consumer_wait(pipes.resident, rows_done, work.work_index >= 0)
        tile = resident_tile(pipes, 0, slot, WARPGROUP, CONFIG)
        held = chunks.hold_chunks(
            tile, inputs.q, CALL.q, (work.matrix, work.start, part_of(work.work_index, CONFIG)), CONFIG
        )
        if len(held) == len(CALL.q.widths):
            pipeline.consumer_release(pipes.resident, slot)
        if CALL.paging is not None:
            held = [_without_other_sequences(q, inputs, work, CALL) for q in held]
        operands = held, slot, pipes, inputs, work, outputs[3:]
        state = acc, weights, row_max, row_sum
        acc, weights, _, first_max, first_sum = _step(
            state, operands, count, work.work_index >= 0, rows_done > 0, True, WARPGROUP, CALL, CONFIG
        )
        if rows_done > 0:
            store_results((acc, row_max, row_sum), inputs, previous, outputs, WARPGROUP, CALL, CONFIG)
        acc, row_max, row_sum = chunks.zero_sums(pipes.streamed_tiles[1]), first_max, first_sum
        for step in range(count + 1, count + work.steps):
            acc, weights, rescale, row_max, row_sum = _step(
                (acc, weights, row_max, row_sum), operands, step, True, True, False, WARPGROUP, CALL, CONFIG
            )
            acc = [wgmma.rescale_rows(chunk, rescale) for chunk in acc]
        if len(held) < len(CALL.q.widths):
            pipeline.consumer_release(pipes.resident, slot)
        count += gl.maximum(work.steps, 1)
        rows_done += 1
        previous = work
    tma.store_wait(0)


@gluon.jit
def _without_other_sequences(q: gl.tensor, inputs: Inputs, work: WorkTile, CALL: gl.constexpr) -> gl.tensor:
    """Zeroes the rows after a work item's end. They could make their warp raise `row_max`, and so change its bits."""
    item, words = work_item(inputs, work.start, CALL), wgmma.pack_operand(q)
    is_own = chunks.tokens_of(packed_rows(work.start, item, CALL), words.type.layout) < item.end
    return gl.convert_layout(wgmma.unpack(gl.where(is_own, words, 0), q.dtype), q.type.layout, assert_trivial=True)


@gluon.jit
def _step(
    state: gl.tuple,
    operands: gl.tuple,
    count: gl.tensor,
    has_keys: gl.tensor,
    has_values: gl.tensor,
    IS_FIRST: gl.constexpr,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Issues this tile's `q @ k.T` and the previous tile's `weights @ v`, and updates the online softmax.

    The caller must multiply `acc` by the `rescale` that is returned. With two warpgroups, the ping-pong barriers make
    them issue their WGMMAs in turn.
    """
    acc, weights, row_max, row_sum = state
    held, slot, pipes, inputs, work, handoffs = operands
    q = chunks.with_held(held, resident_tile(pipes, 0, for_one_step(slot), WARPGROUP, CONFIG), CONFIG)
    k_slot = pipeline.consumer_wait(pipes.streamed, count, has_keys)
    step = read_step(pipes, k_slot, CONFIG)
    if CONFIG.block_m > WGMMA_M:
        pipeline.ping_pong_wait(WARPGROUP)
    scores = chunks.issue_products(q, chunks.slot_of(pipes.streamed_tiles[0], k_slot), CALL.k)
    if CALL.shares_latent:
        if has_values:
            hand_over(handoffs[0], count - 1, (weights, row_max, row_sum))
    if IS_FIRST:
        row_max, row_sum = gl.full_like(row_max, float("-inf")), gl.full_like(row_sum, 0.0)
    v_slot = pipeline.consumer_wait(pipes.streamed_v, count - 1, has_values)
    v = chunks.slot_of(pipes.streamed_tiles[1], v_slot)
    acc = chunks.issue_accumulate(acc, wgmma.unpack(weights, v[0].dtype), v, CALL.v)
    if CONFIG.block_m > WGMMA_M:
        pipeline.ping_pong_arrive(WARPGROUP)

    # A step whose result is discarded has no tile, so its functions are kept from reading outside their arrays.
    coords = step_coords(
        work, Step(step.batch_head, gl.where(work.steps > 0, step.n_start, 0), step.is_masked), CONFIG.block_n, CALL
    )
    coords = in_sequence(coords, work_item(inputs, work.start, CALL), CALL)
    of_score, of_dropout = function_values(pipes, k_slot, inputs, work, coords, CALL)
    scores = warpgroup_mma_wait(len(v), (scores,))
    if not CALL.shares_latent:
        pipeline.consumer_release(pipes.streamed, k_slot)
    step = Step(step.batch_head, step.n_start, step.is_masked & has_keys)
    # Under a soft cap no weight can overflow. The function and the weights then share a basic block, and so overlap.
    if CALL.is_capped and not IS_FIRST and not step.is_masked:
        scores = score_function(scores, of_score, coords, CALL)[0]
        least_max = gl.full_like(row_max, max(1 - CAP_HEADROOM / (CALL.scale * LOG2_E), -1))
        row_max, row_sum, rescale = _raised(least_max, row_max, row_sum, CALL)
        probs, row_sum = _weights(scores, row_max, row_sum, of_dropout, coords, CALL)
    else:
        scores = score_function(scores, of_score, coords, CALL)[0]
        probs, row_max, row_sum, rescale = _mask_and_max(scores, row_max, row_sum, inputs, work, step, IS_FIRST, CALL)
        if pipeline.own_block():
            probs, row_sum = _weights(probs, row_max, row_sum, of_dropout, coords, CALL)
    acc = chunks.wait_for(acc)
    pipeline.consumer_release(pipes.streamed_v, v_slot, has_values)
    return acc, wgmma.pack_operand(wgmma.as_operand(probs, v[0])), rescale, row_max, row_sum


@gluon.jit
def _mask_and_max(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    inputs: Inputs,
    work: WorkTile,
    step: Step,
    IS_FIRST: gl.constexpr,
    CALL: gl.constexpr,
) -> gl.tuple:
    """Masks the scores, and raises `row_max` if they outgrow it. Returns (scores, row_max, row_sum, rescale).

    After a score function the mask waits for the test, since its branch would keep those two from overlapping.
    """
    MASKS_LATE: gl.constexpr = CALL.score is not None and not IS_FIRST
    rescale = gl.full_like(row_max, 1.0)
    if not MASKS_LATE:
        scores = apply_mask(scores, inputs, work, step, CALL)
    if IS_FIRST:
        row_max = raise_max(gl.max(scores, 1), row_max, CALL, True)[0]
    elif wgmma.may_reach(scores, (row_max + RESCALE_THRESHOLD) * (1 / (CALL.scale * LOG2_E))) | (
        step.is_masked & MASKS_LATE
    ):
        if MASKS_LATE:
            scores = apply_mask(scores, inputs, work, step, CALL)
        row_max, row_sum, rescale = _raised(gl.max(scores, 1), row_max, row_sum, CALL)
    return scores, row_max, row_sum, rescale


@gluon.jit
def _raised(tile_max: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, CALL: gl.constexpr) -> gl.tuple:
    row_max, rescale = raise_max(tile_max, row_max, CALL, True)
    return row_max, row_sum * wgmma.per_row_like(rescale, row_sum)[:, None], rescale


@gluon.jit
def _weights(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    of_dropout: gl.tuple,
    coords: TileCoords,
    CALL: gl.constexpr,
) -> gl.tuple:
    """Returns the weights that dropout keeps, and `row_sum` with all the weights added."""
    probs = weights_below(row_max, scores, CALL, True)
    row_sum += thread_sums(probs)
    return drop(probs, of_dropout, coords, CALL), row_sum
