"""The second consumer of Hopper's forward pass when the values are the keys' first channels, as in MLA.

A warpgroup's registers hold only 256 of the output's 512 columns. So the first consumer computes the weights and sums
the first half, and hands each step's weights to this one, which sums the second half from the same tile of keys.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention.hopper_epilogue import store_results, thread_sums
from jbs_kernels.attention.hopper_producer import Pipelines, next_work_tile
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M


class Handoff(NamedTuple):
    pipeline: pipeline.Pipeline  # of one stage
    arrays: gl.tuple  # the packed weights, `row_max`, and the `thread_sums` so far


@gluon.jit
def new_handoff(CONFIG: gl.constexpr) -> Handoff:
    arrays = (
        gl.allocate_shared_memory(gl.uint32, [WGMMA_M, CONFIG.block_n // 2], gl.SwizzledSharedLayout(4, 2, 4, [1, 0])),
        gl.allocate_shared_memory(gl.float32, [WGMMA_M], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.float32, [WGMMA_M, 4], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
    )
    return Handoff(pipeline.new_pipeline(1, 1), arrays)


@gluon.jit
def hand_over(handoff: Handoff, count: gl.tensor, values: gl.tuple) -> None:
    """The first consumer does this while its next `q @ k.T` runs."""
    pipeline.producer_acquire(handoff.pipeline, count)
    for index in gl.static_range(len(values)):
        handoff.arrays[index].store(values[index])
    pipeline.producer_commit(handoff.pipeline, 0)


@gluon.jit
def sum_second_half(
    pipes: Pipelines, inputs: Inputs, outputs: gl.tuple, handoff: Handoff, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """The second consumer's loop over work tiles."""
    values = pipes.streamed_tiles[0][1]
    scores = wgmma.new_accumulator(CONFIG.block_n)
    WORDS: gl.constexpr = wgmma.pack_operand(wgmma.as_operand(scores, values.index(0))).type.layout
    ROWS: gl.constexpr = gl.SliceLayout(1, scores.type.layout)
    count, rows_done = 0, 0
    work = next_work_tile(pipes, rows_done, 1, CONFIG)
    while work.work_index >= 0:
        acc = wgmma.new_accumulator(values.shape[2])
        row_max, row_sum = gl.full([WGMMA_M], float("-inf"), gl.float32, ROWS), thread_sums(scores)
        for step in range(count, count + gl.maximum(work.steps, 1)):
            pipeline.consumer_wait(handoff.pipeline, step)
            words, new_max = handoff.arrays[0].load(WORDS), handoff.arrays[1].load(ROWS)
            rescale = gl.where(new_max == row_max, 1.0, gl.exp2(row_max - new_max))
            row_max, row_sum = new_max, handoff.arrays[2].load(row_sum.type.layout)
            slot = pipeline.consumer_wait(pipes.streamed, step)
            weights = wgmma.as_operand(wgmma.unpack(words, values.dtype), values.index(slot))
            acc = warpgroup_mma(weights, values.index(slot), wgmma.rescale_rows(acc, rescale), is_async=True)
            pipeline.consumer_release(handoff.pipeline, 0)
            acc = warpgroup_mma_wait(0, (acc,))
            pipeline.consumer_release(pipes.streamed, slot)
        store_results(((acc,), row_max, row_sum), inputs, work, outputs, 1, CALL, CONFIG)
        count += gl.maximum(work.steps, 1)
        rows_done += 1
        work = next_work_tile(pipes, rows_done, 1, CONFIG)
