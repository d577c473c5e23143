"""The scheduler warp and the producer warp of Hopper's attention kernels, and their pipelines to the consumers.

The scheduler warp takes the next work index, announces that tile row, and loads its resident tiles. The producer warp
loads the streamed tiles. It lets the scheduler go on shortly before a tile row ends. That is early enough to hide the
scheduler's memory latency, and late enough that a busy program does not claim a long tile row while others are idle.

Each consumer warpgroup takes 64 of the `CONFIG.block_m` rows, or paired ones share them. Shared memory has
`num_resident_stages` slots for the resident tiles, and `num_stages` for the streamed ones. An array of tokens comes as
a TMA descriptor for each chunk that is to be loaded.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jbs_kernels.attention.hopper_chunks import chunk_bytes, load_chunks, new_chunks, new_gathered_chunks, slot_of
from jbs_kernels.attention.hopper_paged_kv import load_pages, look_up_pages
from jbs_kernels.attention.hopper_prefetch import prefetch_mask
from jbs_kernels.attention.main_loop import loop_range_of, tile_at, tile_row_of
from jbs_kernels.attention.specs import Inputs, PagedInputs
from jbs_kernels.attention.tiles import matrix_of
from jbs_kernels.attention.work_items import packed_rows, work_item
from jbs_kernels.common.access import batch_index
from jbs_kernels.hopper import pipeline
from jbs_kernels.hopper.wgmma import WGMMA_M, new_tiles

# The scheduler warp takes the next work index when this many steps of a tile row remain to be loaded.
LOOKAHEAD_STEPS = gl.constexpr(2)


class WorkTile(NamedTuple):
    """One tile row, as the scheduler warp announces it."""

    work_index: gl.tensor  # -1 when the work has run out. Modulo `num_slices`, it is the part of the columns to sum.
    matrix: gl.tensor  # of the result
    start: gl.tensor  # the first resident token
    steps: gl.tensor


class Step(NamedTuple):
    """What the producer warp tells the consumers about one streamed tile."""

    batch_head: gl.tensor
    n_start: gl.tensor  # the first streamed token
    is_masked: gl.tensor


class Pipelines(NamedTuple):
    """The barriers and the shared memory through which the warps of a program communicate."""

    work_tiles: pipeline.Mailbox
    resident: pipeline.Pipeline
    resident_tiles: gl.tuple  # for each chunk of each resident array, a tile for each slot and each 64 rows
    streamed: pipeline.Pipeline
    streamed_v: gl.tuple  # a pipeline only in the forward pass, which holds v a step longer than k
    streamed_tiles: gl.tuple  # the chunks of (k, v), or of (q, dout) and then rows of lse and delta; any staged bias
    step_info: gl.shared_memory_descriptor  # the `Step` of each slot of `streamed`, as two integers


@gluon.jit
def new_pipelines(resident: gl.tuple, streamed: gl.tuple, CALL: gl.constexpr, CONFIG: gl.constexpr) -> Pipelines:
    """Allocates the pipelines, given the TMA descriptors of the resident and the streamed arrays."""
    CONSUMERS: gl.constexpr = CONFIG.num_consumers
    ROW_GROUPS: gl.constexpr = CONFIG.block_m // WGMMA_M
    WRITERS: gl.constexpr = min(CONFIG.num_writers, 1)  # that read each step
    resident_tiles = [new_chunks(CONFIG.num_resident_stages * ROW_GROUPS, array) for array in resident]
    if CALL.paging is None:
        first, second = new_chunks(CONFIG.num_stages, streamed[0]), new_chunks(CONFIG.num_stages, streamed[1])
    else:
        first = new_gathered_chunks(CONFIG.num_stages, CONFIG.block_n, CALL.k, streamed[0].dtype)
        if CALL.shares_latent:
            second = first[:1]
        else:
            second = new_gathered_chunks(CONFIG.num_stages, CONFIG.block_n, CALL.v, streamed[1].dtype)
    streamed_tiles: gl.tuple = first, second
    if CALL.schedule.kv_major:
        ROWS: gl.constexpr = gl.NVMMASharedLayout(0, 32, 1)
        streamed_tiles = streamed_tiles + (
            gl.allocate_shared_memory(gl.float32, [2 * CONFIG.num_stages, CONFIG.block_n], ROWS),
        )
    if CALL.staged is not None:
        streamed_tiles = streamed_tiles + (new_tiles(CONFIG.num_stages * ROW_GROUPS, streamed[len(streamed) - 1]),)
    work_tiles = pipeline.new_mailbox(4, CONSUMERS + CALL.num_producers + CONFIG.num_writers)
    of_resident = pipeline.new_pipeline(CONFIG.num_resident_stages, 1 if CALL.shares_latent else CONSUMERS)
    of_streamed = pipeline.new_pipeline(CONFIG.num_stages, CONSUMERS + WRITERS)
    if CALL.shares_latent:
        of_values = of_streamed
    else:
        of_values = pipeline.new_pipeline(CONFIG.num_stages, CONSUMERS) if CALL.dout is None else ()
    return Pipelines(
        work_tiles,
        of_resident,
        resident_tiles,
        of_streamed,
        of_values,
        streamed_tiles,
        pipeline.new_scalars(2 * CONFIG.num_stages),
    )


@gluon.jit
def run_warps(
    CONSUMER: gl.constexpr,
    raw_inputs: gl.tuple,
    resident: gl.tuple,
    streamed: gl.tuple,
    counters_ptr: gl.tensor,
    outputs: gl.tuple,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Splits the program into its consumer warpgroups, the producer warp and the scheduler warp.

    Each warpgroup runs `CONSUMER(pipes, inputs, outputs, WARPGROUP, CALL, CONFIG)`, and so does any writer warp, with
    the numbers that follow. The last two lists that `warp_specialize` takes are the warps, and the registers per
    thread, of each partition after the first.
    """
    inputs, pipes = Inputs(*raw_inputs), new_pipelines(resident, streamed, CALL, CONFIG)
    if CONFIG.num_writers:
        gl.warp_specialize(
            [
                (_call_consumer, (CONSUMER, pipes, inputs, outputs, 0, CALL, CONFIG)),
                (_call_consumer, (CONSUMER, pipes, inputs, outputs, 1, CALL, CONFIG)),
                (_producer_warp, (pipes, inputs, streamed, CALL, CONFIG)),
                (_scheduler_warp, (pipes, inputs, resident, counters_ptr, CALL, CONFIG)),
                (_call_consumer, (CONSUMER, pipes, inputs, outputs, 2, CALL, CONFIG)),
                (_call_consumer, (CONSUMER, pipes, inputs, outputs, 3, CALL, CONFIG)),
            ],
            [4, 1, 1, 1, 1],
            [240, 24, 24, 24, 24],
        )
    elif CALL.num_producers > 1:
        gl.warp_specialize(
            [
                (_call_consumer, (CONSUMER, pipes, inputs, outputs, 0, CALL, CONFIG)),
                (_call_consumer, (CONSUMER, pipes, inputs, outputs, 1, CALL, CONFIG)),
                (_producer_warp, (pipes, inputs, streamed, CALL, CONFIG)),
                (_scheduler_warp, (pipes, inputs, resident, counters_ptr, CALL, CONFIG)),
                (_producer_warp, (pipes, inputs, streamed, CALL, CONFIG, 1)),
            ],
            [4, 1, 1, 1],
            [240, 24, 24, 24],
        )
    elif CONFIG.num_consumers > 1:
        gl.warp_specialize(
            [
                (_call_consumer, (CONSUMER, pipes, inputs, outputs, 0, CALL, CONFIG)),
                (_call_consumer, (CONSUMER, pipes, inputs, outputs, 1, CALL, CONFIG)),
                (_producer_warp, (pipes, inputs, streamed, CALL, CONFIG)),
                (_scheduler_warp, (pipes, inputs, resident, counters_ptr, CALL, CONFIG)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_call_consumer, (CONSUMER, pipes, inputs, outputs, 0, CALL, CONFIG)),
                (_producer_warp, (pipes, inputs, streamed, CALL, CONFIG)),
                (_scheduler_warp, (pipes, inputs, resident, counters_ptr, CALL, CONFIG)),
            ],
            [1, 1],
            [24, 24],
        )


@gluon.jit
def _call_consumer(
    CONSUMER: gl.constexpr,
    pipes: Pipelines,
    inputs: Inputs,
    outputs: gl.tuple,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """A wrapper, because `warp_specialize` does not accept a function that was passed as an argument."""
    CONSUMER(pipes, inputs, outputs, WARPGROUP, CALL, CONFIG)


@gluon.jit
def next_work_tile(pipes: Pipelines, rows_done: gl.tensor, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr) -> WorkTile:
    """Waits for a consumer's next work tile. Its `start` is the first token of this warpgroup's 64 rows."""
    work_index, matrix, start, steps = pipeline.collect(pipes.work_tiles, rows_done)
    pipeline.consumer_release(pipes.work_tiles.pipeline, 0)
    return WorkTile(work_index, matrix, gl.multiple_of(start, WGMMA_M) + WARPGROUP * WGMMA_M % CONFIG.block_m, steps)


@gluon.jit
def part_of(work_index: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """The part of the results' columns that a work tile sums."""
    return work_index & CONFIG.num_slices - 1


@gluon.jit
def resident_tile(
    pipes: Pipelines, INDEX: gl.constexpr, slot: gl.tensor, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """Those chunks of a warpgroup's resident tile that are in shared memory."""
    ROW_GROUPS: gl.constexpr = CONFIG.block_m // WGMMA_M
    return slot_of(pipes.resident_tiles[INDEX], slot * ROW_GROUPS + WARPGROUP % ROW_GROUPS)


@gluon.jit
def for_one_step(slot: gl.tensor) -> gl.tensor:
    """Hides the resident slot from LLVM, which would otherwise keep 16 addresses in registers for a whole tile row."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [slot], gl.int32, False, 1)


@gluon.jit
def read_step(pipes: Pipelines, slot: gl.tensor, CONFIG: gl.constexpr) -> Step:
    """Reads a slot's `Step`. `n_start` is a multiple of `block_n`, so `is_masked` travels in its lowest bit."""
    packed = pipeline.read_scalar(pipes.step_info, 2 * slot)
    return Step(pipeline.read_scalar(pipes.step_info, 2 * slot + 1), packed & -CONFIG.block_n, packed & 1 == 1)


@gluon.jit
def _scheduler_warp(
    pipes: Pipelines,
    inputs: Inputs,
    resident: gl.tuple,
    counters_ptr: gl.tensor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Claims tile rows from the work counter, announces each, and loads its resident tiles through TMA."""
    SCHED: gl.constexpr = CALL.schedule
    ROW_GROUPS: gl.constexpr = CONFIG.block_m // WGMMA_M
    BYTES: gl.constexpr = ROW_GROUPS * (
        chunk_bytes(resident[0]) + (chunk_bytes(resident[1]) if len(resident) > 1 else 0)
    )
    SKIPPED: gl.constexpr = CONFIG.held_chunks if CONFIG.loads_directly else 0
    work_index, count, UNCLAIMED = gl.program_id(0), 0, 0
    if CONFIG.is_ordered:  # A work tile waits for earlier ones, so none may belong to a program that has not started.
        UNCLAIMED = gl.num_programs(0)
        work_index = pipeline.next_work_index(counters_ptr) - UNCLAIMED
    tile_rows = SCHED.tile_rows if CALL.paging is None else gl.load(PagedInputs(*inputs.paged).counts)
    while work_index < SCHED.matrices * CONFIG.num_slices * tile_rows:
        tile_row = tile_row_of(work_index // CONFIG.num_slices, inputs, CALL, CONFIG)
        steps = 0
        for summand in range(SCHED.num_summed // SCHED.loop_heads):
            steps += gl.maximum(
                loop_range_of(inputs, tile_row.batch_head + summand, tile_row.index, 0, SCHED, CONFIG)[2], 0
            )
        pipeline.post(pipes.work_tiles, (work_index, tile_row.matrix, tile_row.start, steps))
        start = tile_row.start
        if CALL.paging is not None:
            start = packed_rows(start, work_item(inputs, start, CALL), CALL)
            prefetch_mask(inputs, tile_row.batch_head, (start // CALL.paging.work.pack_gqa, 0), CALL)
        slot = pipeline.producer_acquire(pipes.resident, count)
        barrier = pipeline.producer_expect(pipes.resident, slot, BYTES)
        for group in gl.static_range(ROW_GROUPS):
            place = tile_row.batch_head, start + group * WGMMA_M, part_of(work_index, CONFIG)
            for index in gl.static_range(len(resident)):
                tile = resident_tile(pipes, index, slot, group, CONFIG)
                load_chunks(resident[index], CALL.resident[index], place, barrier, tile, SKIPPED)
        count += 1
        pipeline.producer_acquire(pipes.work_tiles.pipeline, count)
        work_index = pipeline.next_work_index(counters_ptr) - UNCLAIMED
    pipeline.post(pipes.work_tiles, (-1, 0, 0, 0))


@gluon.jit
def _producer_warp(
    pipes: Pipelines,
    inputs: Inputs,
    streamed: gl.tuple,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
    POOL: gl.constexpr = 0,
) -> None:
    """Follows the plan of each announced tile row, and loads its streamed tiles through TMA.

    Small pages take so many loads that each `POOL` of a paged cache has a warp of its own.
    """
    SCHED: gl.constexpr = CALL.schedule
    MIN_STEPS: gl.constexpr = 1 if CALL.dout is None else 0  # The forward pass takes a step even in an empty tile row.
    count, rows_done = 0, 0
    work = WorkTile(*pipeline.collect(pipes.work_tiles, rows_done))
    while work.work_index >= 0:
        steps_left, item = work.steps, work_item(inputs, work.start, CALL)
        pipeline.consumer_release(pipes.work_tiles.pipeline, 0, steps_left <= LOOKAHEAD_STEPS)
        for summand in range(SCHED.num_summed // SCHED.loop_heads):
            first_head = work.matrix * SCHED.num_summed + summand
            spans, _, end, tile = loop_range_of(inputs, first_head, work.start // CONFIG.block_m, 0, SCHED, CONFIG)
            masked_end = spans[SCHED.masked_spans - 1][0] if SCHED.masked_spans > 0 else 0
            if CONFIG.is_ordered:
                last_tile = gl.load(row_ranges_of(inputs, first_head, CALL) + work.start // CONFIG.block_m * 3 + 1) - 1
            for i in range(gl.maximum(end, MIN_STEPS)):
                is_masked = i // SCHED.loop_heads < masked_end
                if CONFIG.is_ordered:  # `hopper_dq_writer` says why the tiles count down.
                    tile = last_tile - i // SCHED.loop_heads
                    position = tile - spans[SCHED.num_spans - 1][1]
                    is_masked = (position < masked_end) | (position >= spans[SCHED.num_spans - 1][0])
                step = Step(first_head + i % SCHED.loop_heads, tile * CONFIG.block_n, is_masked)
                tile = tile_at(inputs, spans, first_head, (i + 1) // SCHED.loop_heads, SCHED)
                if CALL.paging is None:
                    if is_masked:
                        corner = (step.n_start, work.start) if SCHED.kv_major else (work.start, step.n_start)
                        prefetch_mask(inputs, step.batch_head, corner, CALL)
                    _load_stage(pipes, streamed, count, step, work, CALL, CONFIG)
                else:
                    pages = look_up_pages(inputs, item, step.n_start, CALL, CONFIG)
                    _load_paged_stage(pipes, streamed, count, step, pages, POOL, CALL, CONFIG)
                count += 1
                steps_left -= 1
                pipeline.consumer_release(pipes.work_tiles.pipeline, 0, steps_left == LOOKAHEAD_STEPS)
        rows_done += 1
        work = WorkTile(*pipeline.collect(pipes.work_tiles, rows_done))


@gluon.jit
def row_ranges_of(inputs: Inputs, batch_head: gl.tensor, CALL: gl.constexpr) -> gl.tensor:
    return matrix_of(inputs.row_ranges, CALL.schedule.span_table, batch_head, 3 * CALL.schedule.tile_rows)


@gluon.jit
def _announce(pipes: Pipelines, count: gl.tensor, step: Step) -> gl.tensor:
    """Acquires the next slot of the streamed pipeline, writes its `Step`, and returns it."""
    slot = pipeline.producer_acquire(pipes.streamed, count)
    pipeline.write_scalar(pipes.step_info, 2 * slot, step.n_start + step.is_masked)
    pipeline.write_scalar(pipes.step_info, 2 * slot + 1, step.batch_head)
    return slot


@gluon.jit
def _load_paged_stage(
    pipes: Pipelines,
    pools: gl.tuple,
    count: gl.tensor,
    step: Step,
    pages: gl.tensor,
    POOL: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Fills the next slot with a tile of keys and its `Step` or, for pool 1, with a tile of values."""
    X: gl.constexpr = CALL.streamed[POOL]
    slot = pipeline.producer_acquire(pipes.streamed_v, count) if POOL else _announce(pipes, count, step)
    barrier = pipeline.producer_expect(
        pipes.streamed_v if POOL else pipes.streamed, slot, 2 * CONFIG.block_n * X.padded_dim
    )
    load_pages(pools[POOL], X, step, pages, barrier, slot_of(pipes.streamed_tiles[POOL], slot), CALL)


@gluon.jit
def _load_stage(
    pipes: Pipelines,
    streamed: gl.tuple,
    count: gl.tensor,
    step: Step,
    work: WorkTile,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Fills the next slot of the streamed pipeline with a step's tiles and its `Step`.

    `streamed` holds the descriptors of (k, v) or, if kv_major, of (q, dout, statistics), and then that of any staged
    bias.
    """
    FIRST_BYTES: gl.constexpr = chunk_bytes(streamed[0])
    SECOND_BYTES: gl.constexpr = chunk_bytes(streamed[1])
    STATISTICS_BYTES: gl.constexpr = 2 * streamed[2].block_type.nbytes if CALL.schedule.kv_major else 0
    ROW_GROUPS: gl.constexpr = CONFIG.block_m // WGMMA_M
    LAST: gl.constexpr = len(streamed) - 1
    BIAS_BYTES: gl.constexpr = 0 if CALL.staged is None else ROW_GROUPS * streamed[LAST].block_type.nbytes
    slot = _announce(pipes, count, step)
    barrier = pipeline.producer_expect(
        pipes.streamed, slot, FIRST_BYTES + BIAS_BYTES + (0 if CALL.dout is None else SECOND_BYTES + STATISTICS_BYTES)
    )
    place = step.batch_head, step.n_start, part_of(work.work_index, CONFIG)
    load_chunks(streamed[0], CALL.streamed[0], place, barrier, slot_of(pipes.streamed_tiles[0], slot))
    if CALL.staged is not None:
        matrix = batch_index(step.batch_head, CALL.score.arrays[CALL.staged].batch_map)
        for group in gl.static_range(ROW_GROUPS):
            first = work.start + group * WGMMA_M
            corner = (matrix, step.n_start, first) if CALL.schedule.kv_major else (matrix, first, step.n_start)
            tma.async_load(streamed[LAST], corner, barrier, pipes.streamed_tiles[LAST].index(slot * ROW_GROUPS + group))
    if CALL.dout is None:
        barrier = pipeline.producer_expect(
            pipes.streamed_v, pipeline.producer_acquire(pipes.streamed_v, count), SECOND_BYTES
        )
    load_chunks(streamed[1], CALL.streamed[1], place, barrier, slot_of(pipes.streamed_tiles[1], slot))
    if CALL.schedule.kv_major:
        for row in gl.static_range(2):
            tma_at = 2 * batch_index(step.batch_head, CALL.statistics[1]) + row, step.n_start
            tma.async_load(streamed[2], tma_at, barrier, pipes.streamed_tiles[2].index(2 * slot + row))
