"""Hopper's forward pass token by token, for keys whose first channels are the values, as in DeepSeek's attention.

The kernel is persistent and warp-specialised. TMA cannot gather, so a producer warpgroup copies the selected keys with
`cp.async`. The two consumers divide the output's columns as in `jbs_kernels.attention.hopper_latent`: the first
computes the weights, and hands them to the second. The lists of keys are those of `by_token`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention.forward import finalize_softmax, raise_max, weights_below
from jbs_kernels.attention.hopper_chunks import new_gathered_chunks
from jbs_kernels.attention.hopper_epilogue import thread_sums
from jbs_kernels.attention.hopper_latent import Handoff, hand_over, new_handoff
from jbs_kernels.attention.scores import scaled
from jbs_kernels.attention.selected.by_token import Work, keys_at, result_rows, store_statistics, work_of
from jbs_kernels.attention.selected.rows import Rows, row_pointers, rows_of, store_rows, traced_scale
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M

_PRODUCERS = gl.constexpr(128)  # Each of the producer's threads arrives at a barrier when its own copies have.


class Shared(NamedTuple):
    q_pipeline: pipeline.Pipeline
    k_pipeline: pipeline.Pipeline
    q: gl.tuple  # `[stages, rows, width]` for each chunk
    k: gl.tuple
    handoff: Handoff  # with the factor for `acc` in place of `row_max`


@gluon.jit
def hopper_selected_latent_kernel(
    raw_inputs: gl.tuple,
    lists: gl.tuple,
    results: gl.tuple,
    CALL: gl.constexpr,
    SEL: gl.constexpr,
    WORK: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """The programs take the `WORK` indices of `by_token.work_of` in turn."""
    inputs = Inputs(*raw_inputs)
    DTYPE: gl.constexpr = inputs.q.dtype.element_ty
    shared = Shared(
        pipeline.new_pipeline(1, 1, _PRODUCERS),
        pipeline.new_pipeline(CONFIG.num_stages, 2, _PRODUCERS),
        new_gathered_chunks(1, WGMMA_M, CALL.q, DTYPE),
        new_gathered_chunks(CONFIG.num_stages, CONFIG.block_n, CALL.k, DTYPE),
        new_handoff(CONFIG),
    )
    gl.warp_specialize(
        [
            (_first_consumer, (shared, inputs, lists, results, CALL, SEL, WORK, CONFIG)),
            (_second_consumer, (shared, inputs, lists, results, CALL, SEL, WORK, CONFIG)),
            (_producer, (shared, inputs, lists, CALL, SEL, WORK, CONFIG)),
        ],
        [4, 4],
        [192, 72],
    )


@gluon.jit
def _copy_rows(
    into: pipeline.Pipeline, count: gl.tensor, chunks: gl.tuple, array_ptr: gl.tensor, X: gl.constexpr, rows: Rows
) -> None:
    stage = pipeline.producer_acquire(into, count)
    for chunk in gl.static_range(len(chunks)):
        dims = X.starts[chunk] + gl.arange(0, X.widths[chunk], gl.SliceLayout(0, rows.tokens.type.layout))[None, :]
        pointers, exists = row_pointers(array_ptr, X, rows, dims)
        async_copy.async_load(chunks[chunk].index(stage), pointers, exists)
    async_copy.mbarrier_arrive(into.full.index(stage), increment_count=False)


@gluon.jit
def _producer(
    shared: Shared,
    inputs: Inputs,
    lists: gl.tuple,
    CALL: gl.constexpr,
    SEL: gl.constexpr,
    WORK: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    slots, steps = gl.arange(0, CONFIG.block_n, ROWS)[:, None], 0
    for index in range(gl.program_id(0), WORK, gl.num_programs(0)):
        work = work_of(index, lists, CALL, SEL, CONFIG)
        rows = rows_of(work.selection, work.first_head + gl.arange(0, WGMMA_M, ROWS)[:, None], CALL)
        keys = keys_at(lists, work.local, work.begin + slots, CALL, SEL)
        _copy_rows(shared.q_pipeline, index // gl.num_programs(0), shared.q, inputs.q, CALL.q, rows)
        for first in range(work.begin, work.end, CONFIG.block_n):
            following = keys_at(lists, work.local, first + CONFIG.block_n + slots, CALL, SEL)
            _copy_rows(shared.k_pipeline, steps, shared.k, inputs.k, CALL.k, Rows(rows.batch_head, 0, keys))
            keys, steps = following, steps + 1


@gluon.jit
def _add_values(acc: gl.tensor, words: gl.tensor, rescale: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    """Issues `acc * rescale + weights @ values`."""
    weights = wgmma.as_operand(wgmma.unpack(words, values.dtype), values)
    return warpgroup_mma(weights, values, wgmma.rescale_rows(acc, rescale), is_async=True)


@gluon.jit
def _first_consumer(
    shared: Shared,
    inputs: Inputs,
    lists: gl.tuple,
    results: gl.tuple,
    CALL: gl.constexpr,
    SEL: gl.constexpr,
    WORK: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    SCORES: gl.constexpr = wgmma.accumulator_layout(CONFIG.block_n)
    slots, steps = gl.arange(0, CONFIG.block_n, gl.SliceLayout(0, SCORES)), 0
    for index in range(gl.program_id(0), WORK, gl.num_programs(0)):
        work = work_of(index, lists, CALL, SEL, CONFIG)
        acc, row_sum = wgmma.new_accumulator(CALL.v.widths[0]), thread_sums(wgmma.new_accumulator(CONFIG.block_n))
        row_max = gl.full([WGMMA_M], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
        factor = traced_scale(inputs, work.selection // CALL.q.length * CALL.group, SEL.scale)
        pipeline.consumer_wait(shared.q_pipeline, index // gl.num_programs(0))
        for first in range(work.begin, work.end, CONFIG.block_n):
            stage = pipeline.consumer_wait(shared.k_pipeline, steps)
            fence_async_shared()
            scores = wgmma.new_accumulator(CONFIG.block_n)
            for chunk in gl.static_range(len(shared.k)):
                q, k = shared.q[chunk].index(0), shared.k[chunk].index(stage)
                scores = warpgroup_mma(q, k.permute((1, 0)), scores, use_acc=chunk > 0, is_async=True)
            is_seen = keys_at(lists, work.local, first + slots, CALL, SEL) < CALL.k.length
            scores = gl.where(is_seen[None, :], scaled(warpgroup_mma_wait(0, (scores,)) * factor, CALL), float("-inf"))
            pipeline.consumer_release(shared.q_pipeline, 0, first + CONFIG.block_n >= work.end)
            row_max, rescale = raise_max(gl.max(scores, 1), row_max, CALL, False)
            weights, values = weights_below(row_max, scores, CALL, False), shared.k[0].index(stage)
            row_sum = row_sum * wgmma.per_row_like(rescale, row_sum)[:, None] + thread_sums(weights)
            words = wgmma.pack_operand(wgmma.as_operand(weights, values))
            acc = _add_values(acc, words, rescale, values)
            hand_over(shared.handoff, steps, (words, rescale, row_sum))
            acc = warpgroup_mma_wait(0, (acc,))
            pipeline.consumer_release(shared.k_pipeline, stage)
            steps += 1
        pipeline.consumer_release(shared.q_pipeline, 0, work.begin >= work.end)
        _store_half(acc, row_max, row_sum, inputs, work, results, 0, CALL)


@gluon.jit
def _second_consumer(
    shared: Shared,
    inputs: Inputs,
    lists: gl.tuple,
    results: gl.tuple,
    CALL: gl.constexpr,
    SEL: gl.constexpr,
    WORK: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    handoff, scores, steps = shared.handoff, wgmma.new_accumulator(CONFIG.block_n), 0
    WORDS: gl.constexpr = wgmma.pack_operand(wgmma.as_operand(scores, shared.k[1].index(0))).type.layout
    ROWS: gl.constexpr = gl.SliceLayout(1, scores.type.layout)
    for index in range(gl.program_id(0), WORK, gl.num_programs(0)):
        work = work_of(index, lists, CALL, SEL, CONFIG)
        acc, row_sum = wgmma.new_accumulator(CALL.v.widths[1]), thread_sums(scores)
        for _ in range(work.begin, work.end, CONFIG.block_n):
            stage = pipeline.consumer_wait(shared.k_pipeline, steps)
            fence_async_shared()
            pipeline.consumer_wait(handoff.pipeline, steps)
            words, rescale = handoff.arrays[0].load(WORDS), handoff.arrays[1].load(ROWS)
            row_sum = handoff.arrays[2].load(row_sum.type.layout)
            acc = _add_values(acc, words, rescale, shared.k[1].index(stage))
            pipeline.consumer_release(handoff.pipeline, 0)
            acc = warpgroup_mma_wait(0, (acc,))
            pipeline.consumer_release(shared.k_pipeline, stage)
            steps += 1
        _store_half(acc, gl.zeros([WGMMA_M], gl.float32, ROWS), row_sum, inputs, work, results, 1, CALL)


@gluon.jit
def _store_half(
    acc: gl.tensor,
    row_max: gl.tensor,
    row_sums: gl.tensor,
    inputs: Inputs,
    work: Work,
    results: gl.tuple,
    HALF: gl.constexpr,
    CALL: gl.constexpr,
) -> None:
    """Stores one consumer's columns. Only the first knows `row_max`, so it stores the statistics."""
    row_max, row_sum = wgmma.per_row_like(row_max, acc), wgmma.per_row_like(gl.sum(row_sums, 1), acc)
    heads = gl.arange(0, WGMMA_M, row_sum.type.layout)
    dims = CALL.v.starts[HALF] + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    out = finalize_softmax((acc, row_max, row_sum), inputs, (), work.split, (), CALL)[0]
    store_rows(results[0], CALL.results[0], result_rows(work, heads[:, None], CALL), dims, out)
    if HALF == 0:
        store_statistics(results, result_rows(work, heads, CALL), row_max, row_sum, CALL)
