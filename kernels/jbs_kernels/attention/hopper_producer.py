"""The two warps that feed attention's warpgroups.

The planner draws the next line, announces it, and loads its own tokens. The streamer loads the tiles of
the other side. It lets the planner go on shortly before a line's end: early enough to hide the planner's
trips to memory, and late enough that a program does not hoard a long line.

`CONFIG.block_m` is 64 for each warpgroup. There are `depth` slots for own tokens and `stages` for the others.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jbs_kernels.attention.main_loop import line_of, route_of, tile_at
from jbs_kernels.attention.specs import Inputs, TermInputs
from jbs_kernels.attention.tiles import matrix_of
from jbs_kernels.common.access import batch_index
from jbs_kernels.hopper import pipeline
from jbs_kernels.hopper.wgmma import WGMMA_M, new_tiles

# How many steps before the end of a line the next is drawn.
LEAD = gl.constexpr(2)


class Job(NamedTuple):
    ticket: gl.tensor  # -1 when the work has run out
    matrix: gl.tensor
    start: gl.tensor  # the line's first token
    steps: gl.tensor


class Step(NamedTuple):
    number: gl.tensor
    position: gl.tensor  # the first token of the other side
    is_masked: gl.tensor


class Feed(NamedTuple):
    jobs: pipeline.Mailbox
    own: pipeline.Pipeline
    own_tiles: gl.tuple  # of each array, a tile for each slot and warpgroup
    other: pipeline.Pipeline
    second: pipeline.Pipeline  # for the forward pass, which holds its values a step longer than its keys.
    other_tiles: gl.tuple  # of the two arrays, and then of any statistics
    notes: gl.shared_memory_descriptor  # the `Step` in each slot of `other`


@gluon.jit
def new_feed(own: gl.tuple, other: gl.tuple, CONFIG: gl.constexpr) -> Feed:
    """Takes the descriptors of both sides."""
    GROUPS: gl.constexpr = CONFIG.block_m // WGMMA_M
    own_tiles: gl.tuple = ()
    for index in gl.static_range(len(own)):
        own_tiles = own_tiles + (new_tiles(CONFIG.num_resident_stages * GROUPS, own[index]),)
    other_tiles: gl.tuple = (new_tiles(CONFIG.num_stages, other[0]), new_tiles(CONFIG.num_stages, other[1]))
    if len(other) > 2:
        ROWS: gl.constexpr = gl.NVMMASharedLayout(0, 32, 1)
        other_tiles = other_tiles + (
            gl.allocate_shared_memory(gl.float32, [2 * CONFIG.num_stages, CONFIG.block_n], ROWS),
        )
    return Feed(
        pipeline.new_mailbox(4, GROUPS + 1),
        pipeline.new_pipeline(CONFIG.num_resident_stages, GROUPS),
        own_tiles,
        pipeline.new_pipeline(CONFIG.num_stages, GROUPS),
        pipeline.new_pipeline(CONFIG.num_stages, GROUPS),
        other_tiles,
        pipeline.new_scalars(2 * CONFIG.num_stages),
    )


@gluon.jit
def run(
    WORK: gl.constexpr,
    given: gl.tuple,
    own: gl.tuple,
    other: gl.tuple,
    tickets_ptr: gl.tensor,
    extras: gl.tuple,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Runs `WORK(feed, inputs, extras, GROUP, CALL, CONFIG)` in each warpgroup, and the two warps beside them."""
    inputs, feed = Inputs(*given), new_feed(own, other, CONFIG)
    if CONFIG.block_m > WGMMA_M:
        gl.warp_specialize(
            [
                (_work, (WORK, feed, inputs, extras, 0, CALL, CONFIG)),
                (_work, (WORK, feed, inputs, extras, 1, CALL, CONFIG)),
                (_producer_warp, (feed, inputs, other, CALL, CONFIG)),
                (_scheduler_warp, (feed, inputs, own, tickets_ptr, CALL, CONFIG)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_work, (WORK, feed, inputs, extras, 0, CALL, CONFIG)),
                (_producer_warp, (feed, inputs, other, CALL, CONFIG)),
                (_scheduler_warp, (feed, inputs, own, tickets_ptr, CALL, CONFIG)),
            ],
            [1, 1],
            [24, 24],
        )


@gluon.jit
def _work(
    WORK: gl.constexpr,
    feed: Feed,
    inputs: Inputs,
    extras: gl.tuple,
    GROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """`warp_specialize` takes no function that came as an argument."""
    WORK(feed, inputs, extras, GROUP, CALL, CONFIG)


@gluon.jit
def corner(X: gl.constexpr, number: gl.tensor, start: gl.tensor) -> gl.tuple:
    return batch_index(number, X.batch_map), batch_index(number, X.head_map), start, 0


@gluon.jit
def next_job(feed: Feed, lines: gl.tensor, GROUP: gl.constexpr) -> Job:
    """For a warpgroup that has done that many lines. `start` is its own first token."""
    ticket, matrix, start, steps = pipeline.collect(feed.jobs, lines)
    pipeline.consumer_release(feed.jobs.pipeline, 0)
    return Job(ticket, matrix, gl.multiple_of(start, WGMMA_M) + GROUP * WGMMA_M, steps)


@gluon.jit
def own_tile(
    feed: Feed, INDEX: gl.constexpr, slot: gl.tensor, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.shared_memory_descriptor:
    return feed.own_tiles[INDEX].index(slot * (CONFIG.block_m // WGMMA_M) + GROUP)


@gluon.jit
def step_in(feed: Feed, slot: gl.tensor) -> Step:
    note = pipeline.read_scalar(feed.notes, 2 * slot)
    return Step(pipeline.read_scalar(feed.notes, 2 * slot + 1), note & -WGMMA_M, note & 1 == 1)


@gluon.jit
def _scheduler_warp(
    feed: Feed, inputs: Inputs, own: gl.tuple, tickets_ptr: gl.tensor, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    PLAN: gl.constexpr = CALL.schedule
    GROUPS: gl.constexpr = CONFIG.block_m // WGMMA_M
    BYTES: gl.constexpr = GROUPS * (own[0].block_type.nbytes + (own[1].block_type.nbytes if len(own) > 1 else 0))
    ticket, count = gl.program_id(0), 0
    while ticket < PLAN.matrices * PLAN.lines:
        line = line_of(ticket, inputs, CALL, CONFIG)
        steps = 0
        for member in range(PLAN.members // PLAN.turns):
            steps += gl.maximum(route_of(inputs, line.number + member, line.index, 0, PLAN, CONFIG)[2], 0)
        pipeline.post(feed.jobs, (ticket, line.matrix, line.start, steps))
        slot = pipeline.producer_acquire(feed.own, count)
        barrier = pipeline.producer_expect(feed.own, slot, BYTES)
        for group in gl.static_range(GROUPS):
            for index in gl.static_range(len(own)):
                at = corner(CALL.own[index], line.number, line.start + group * WGMMA_M)
                tma.async_load(own[index], at, barrier, own_tile(feed, index, slot, group, CONFIG))
        count += 1
        pipeline.producer_acquire(feed.jobs.pipeline, count)
        ticket = pipeline.next_work_index(tickets_ptr)
    pipeline.post(feed.jobs, (-1, 0, 0, 0))


@gluon.jit
def _producer_warp(feed: Feed, inputs: Inputs, other: gl.tuple, CALL: gl.constexpr, CONFIG: gl.constexpr) -> None:
    PLAN: gl.constexpr = CALL.schedule
    LEAST: gl.constexpr = 1 if CALL.g is None else 0  # The forward pass takes a step even in an empty line.
    count, lines = 0, 0
    job = Job(*pipeline.collect(feed.jobs, lines))
    while job.ticket >= 0:
        left = job.steps
        pipeline.consumer_release(feed.jobs.pipeline, 0, left <= LEAD)
        for member in range(PLAN.members // PLAN.turns):
            first = job.matrix * PLAN.members + member
            spans, _, end, tile = route_of(inputs, first, job.start // CONFIG.block_m, 0, PLAN, CONFIG)
            for turn in range(gl.maximum(end, LEAST)):
                is_masked = turn // PLAN.turns < (spans[PLAN.masked - 1][0] if PLAN.masked > 0 else 0)
                step = Step(first + turn % PLAN.turns, tile * CONFIG.block_n, is_masked)
                tile = tile_at(inputs, spans, first, (turn + 1) // PLAN.turns, PLAN)
                if is_masked:
                    _prefetch_ids(inputs, job, step, CALL)
                _send(feed, other, count, step, CALL)
                count += 1
                left -= 1
                pipeline.consumer_release(feed.jobs.pipeline, 0, left == LEAD)
        lines += 1
        job = Job(*pipeline.collect(feed.jobs, lines))


@gluon.jit
def _prefetch_ids(inputs: Inputs, job: Job, step: Step, CALL: gl.constexpr) -> None:
    """Brings a tile's segment ids into L1, where the warpgroups need not wait for them."""
    lanes = 4 * gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    for term in gl.static_range(len(CALL.terms)):
        ids = TermInputs(*inputs.terms[term]).ids
        for pair in gl.static_range(len(ids)):
            for side in gl.static_range(2):
                _prefetch(
                    ids[pair][side],
                    CALL.terms[term].ids[pair][side],
                    CALL.terms[term].id_sides[side],
                    step.number,
                    (job.start if side == CALL.schedule.flipped else step.position) + lanes,
                )


@gluon.jit
def _prefetch(ids_ptr: gl.tensor, MAP: gl.constexpr, X: gl.constexpr, number: gl.tensor, tokens: gl.tensor) -> None:
    at = matrix_of(ids_ptr, MAP, number, X.length) + gl.minimum(tokens, X.length - 1)
    gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [at], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _send(feed: Feed, other: gl.tuple, count: gl.tensor, step: Step, CALL: gl.constexpr) -> None:
    FIRST: gl.constexpr = other[0].block_type.nbytes
    SECOND: gl.constexpr = other[1].block_type.nbytes
    STATISTICS: gl.constexpr = 2 * other[2].block_type.nbytes if len(other) > 2 else 0
    slot = pipeline.producer_acquire(feed.other, count)
    pipeline.write_scalar(feed.notes, 2 * slot, step.position + step.is_masked)
    pipeline.write_scalar(feed.notes, 2 * slot + 1, step.number)
    barrier = pipeline.producer_expect(feed.other, slot, FIRST if CALL.g is None else FIRST + SECOND + STATISTICS)
    tma.async_load(
        other[0], corner(CALL.other[0], step.number, step.position), barrier, feed.other_tiles[0].index(slot)
    )
    if CALL.g is None:
        barrier = pipeline.producer_expect(feed.second, pipeline.producer_acquire(feed.second, count), SECOND)
    tma.async_load(
        other[1], corner(CALL.other[1], step.number, step.position), barrier, feed.other_tiles[1].index(slot)
    )
    if len(other) > 2:
        for row in gl.static_range(2):
            at = 2 * batch_index(step.number, CALL.statistics[1]) + row, step.position
            tma.async_load(other[2], at, barrier, feed.other_tiles[2].index(2 * slot + row))
