"""The two warps that feed attention's warpgroups, and how the warpgroups read what they are sent.

The planner draws the next line, announces it, and loads its own tokens. The streamer loads the tiles of
the other side. It lets the planner go on shortly before a line's end: early enough to hide the planner's
three trips to memory, and late enough that a program does not hoard a long line.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jbs_kernels.access import batch_index
from jbs_kernels.attention.specs import Inputs, TermInputs
from jbs_kernels.attention.tiles import Place, matrix_of
from jbs_kernels.attention.visibility import visible
from jbs_kernels.attention.walk import Line, line_of, route_of, tile_at
from jbs_kernels.hopper import rings
from jbs_kernels.hopper.tensor_cores import HEIGHT, load, new_tiles, sum_layout

# How many steps before the end of a line the next is drawn.
LEAD = gl.constexpr(2)


class Job(NamedTuple):
    ticket: gl.tensor  # -1 when the work has run out
    matrix: gl.tensor
    index: gl.tensor
    steps: gl.tensor


class Feed(NamedTuple):
    jobs: rings.Mailbox
    own: rings.Ring
    own_tiles: gl.tuple  # of each array, a tile for each slot and warpgroup
    other: gl.tuple  # a ring for each of the other side's two arrays
    other_tiles: gl.tuple  # those arrays, then any statistics, which travel with the first
    notes: gl.shared_memory_descriptor  # for each slot of the first: its position, or -1 if unmasked, and its number


@gluon.jit
def new_feed(own: gl.tuple, other: gl.tuple, TILES: gl.constexpr) -> Feed:
    GROUPS: gl.constexpr = TILES.rows // HEIGHT
    own_tiles: gl.tuple = ()
    other_tiles: gl.tuple = ()
    for index in gl.static_range(len(own)):
        own_tiles = own_tiles + (new_tiles(TILES.depth * GROUPS, own[index]),)
    for index in gl.static_range(2):
        other_tiles = other_tiles + (new_tiles(TILES.stages, other[index]),)
    if len(other) > 2:
        other_tiles = other_tiles + (gl.allocate_shared_memory(gl.float32, [2 * TILES.stages, TILES.columns], gl.NVMMASharedLayout(0, 32, 1)),)
    return Feed(
        rings.new_mailbox(4, GROUPS + 1),
        rings.new_ring(TILES.depth, GROUPS),
        own_tiles,
        (rings.new_ring(TILES.stages, GROUPS), rings.new_ring(TILES.stages, GROUPS)),
        other_tiles,
        rings.new_notes(2 * TILES.stages),
    )


@gluon.jit
def corner(X: gl.constexpr, number: gl.tensor, start: gl.tensor) -> gl.tuple:
    return batch_index(number, X.batch_map), batch_index(number, X.head_map), start, 0


@gluon.jit
def plan(
    feed: Feed,
    inputs: Inputs,
    own: gl.tuple,
    tickets_ptr: gl.tensor,
    CALL: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    PLAN: gl.constexpr = CALL.schedule
    GROUPS: gl.constexpr = TILES.rows // HEIGHT
    BYTES: gl.constexpr = GROUPS * (own[0].block_type.nbytes + (own[1].block_type.nbytes if len(own) > 1 else 0))
    ticket, count = gl.program_id(0), 0
    while ticket < PLAN.matrices * PLAN.lines:
        line = line_of(ticket, inputs, CALL, TILES)
        steps = line.route[2]
        if len(own) > 0 and opt(TILES, "sorted"):
            index = gl.load(inputs.records + PLAN.lines * 2 * PLAN.spans + (line.index if PLAN.flipped else PLAN.lines - 1 - line.index))
            line = Line(line.matrix, line.number, index, index * TILES.rows, line.split, route_of(inputs, line.number, index, 0, PLAN, TILES))
            steps = line.route[2]
        for member in range(1, PLAN.members // PLAN.turns):
            steps += route_of(inputs, line.number + member, line.index, 0, PLAN, TILES)[2]
        rings.post(feed.jobs, (ticket, line.matrix, line.index, steps))
        slot = rings.claim(feed.own, count)
        barrier = rings.expect(feed.own, slot, BYTES)
        for group in gl.static_range(GROUPS):
            for index in gl.static_range(len(own)):
                at = corner(CALL.own[index], line.number, line.start + group * HEIGHT)
                load(own[index], at, barrier, feed.own_tiles[index].index(slot * GROUPS + group))
        count += 1
        rings.claim(feed.jobs.ring, count)
        ticket = rings.next_ticket(tickets_ptr)
    rings.post(feed.jobs, (-1, 0, 0, 0))


@gluon.jit
def stream(
    feed: Feed,
    inputs: Inputs,
    other: gl.tuple,
    CALL: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    LEAST: gl.constexpr = 1 if CALL.g is None else 0  # The forward pass takes a step even in an empty line.
    PLAN: gl.constexpr = CALL.schedule
    count, lines = 0, 0
    job = Job(*rings.collect(feed.jobs, gl.to_tensor(0)))
    while job.ticket >= 0:
        left = job.steps
        rings.release(feed.jobs.ring, 0, left <= LEAD)
        for member in range(PLAN.members // PLAN.turns):
            first = job.matrix * PLAN.members + member
            spans, _, end, tile = route_of(inputs, first, job.index, 0, PLAN, TILES)
            for turn in range(gl.maximum(end, LEAST)):
                is_masked = False
                if PLAN.masked > 0:
                    is_masked = turn // PLAN.turns < spans[PLAN.masked - 1][0]
                position = tile * TILES.columns
                tile = tile_at(inputs, spans, first, (turn + 1) // PLAN.turns, PLAN)
                if not opt(TILES, "nopf"):
                    _prefetch_ids(inputs, first, job.index * TILES.rows, position, is_masked, CALL)
                _send(feed, other, count, first + turn % PLAN.turns, position, is_masked, CALL)
                count += 1
                left -= 1
                rings.release(feed.jobs.ring, 0, left == LEAD)
        lines += 1
        job = Job(*rings.collect(feed.jobs, lines))


@gluon.constexpr_function
def opt(tiles, name):
    return name in tiles.options


@gluon.jit
def _prefetch_ids(
    inputs: Inputs, number: gl.tensor, own: gl.tensor, other: gl.tensor, is_masked: gl.tensor, CALL: gl.constexpr
) -> None:
    """Brings a masked tile's segment ids into L1, where the warpgroups need not wait for them."""
    lanes = 4 * gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    starts = (other, own) if CALL.schedule.flipped else (own, other)
    for term in gl.static_range(len(CALL.terms)):
        for pair in gl.static_range(len(CALL.terms[term].ids)):
            if is_masked:
                for side in gl.static_range(2):
                    length = CALL.k.length if side else CALL.q.length
                    ids = TermInputs(*inputs.terms[term]).ids[pair][side]
                    ids_ptr = matrix_of(ids, CALL.terms[term].ids[pair][side], number, CALL.k.length if side else CALL.q.length)
                    at = ids_ptr + gl.minimum(starts[side] + lanes, length - 1)
                    gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [at], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _send(
    feed: Feed,
    other: gl.tuple,
    count: gl.tensor,
    number: gl.tensor,
    position: gl.tensor,
    is_masked: gl.tensor,
    CALL: gl.constexpr,
) -> None:
    slot = rings.claim(feed.other[0], count)
    rings.write(feed.notes, 2 * slot, 2 * position + is_masked)
    rings.write(feed.notes, 2 * slot + 1, number)
    FIRST: gl.constexpr = other[0].block_type.nbytes
    SECOND: gl.constexpr = other[1].block_type.nbytes
    EXTRA: gl.constexpr = 2 * other[2].block_type.nbytes if len(other) > 2 else 0
    barrier = rings.expect(feed.other[0], slot, FIRST if CALL.g is None else FIRST + SECOND + EXTRA)
    load(other[0], corner(CALL.other[0], number, position), barrier, feed.other_tiles[0].index(slot))
    if CALL.g is None:
        barrier = rings.expect(feed.other[1], rings.claim(feed.other[1], count), SECOND)
    load(other[1], corner(CALL.other[1], number, position), barrier, feed.other_tiles[1].index(slot))
    if len(other) > 2:
        for row in gl.static_range(2):
            at = 2 * batch_index(number, CALL.statistics[1]) + row, position
            load(other[2], at, barrier, feed.other_tiles[2].index(2 * slot + row))


@gluon.jit
def next_job(feed: Feed, lines: gl.tensor) -> Job:
    """For a warpgroup that has done that many lines."""
    job = Job(*rings.collect(feed.jobs, lines))
    rings.release(feed.jobs.ring, 0)
    return job


@gluon.jit
def own_tile(
    feed: Feed, INDEX: gl.constexpr, slot: gl.tensor, GROUP: gl.constexpr, TILES: gl.constexpr
) -> gl.shared_memory_descriptor:
    return feed.own_tiles[INDEX].index(slot * (TILES.rows // HEIGHT) + GROUP)


@gluon.jit
def place_of(
    number: gl.tensor, own: gl.tensor, other: gl.tensor, COLUMNS: gl.constexpr, CALL: gl.constexpr
) -> Place:
    """A warpgroup's tile, in the layout of its sums."""
    down = own + gl.arange(0, HEIGHT, gl.SliceLayout(1, sum_layout(COLUMNS)))[:, None]
    lanes = gl.arange(0, COLUMNS, gl.SliceLayout(0, sum_layout(COLUMNS)))
    # Two bits of a column come from the thread. Unless they are hidden, LLVM keeps each column in a register for good.
    first = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [other + (lanes & 6)], gl.int32, is_pure=True, pack=1)
    across = gl.max_contiguous(gl.multiple_of(first & (6 - COLUMNS) | lanes & -7, 2), 2)[None, :]
    if CALL.schedule.flipped:
        place = Place(number, number, other, own, across, down)
    else:
        place = Place(number, number, own, other, down, across)
    return place


@gluon.jit
def masked(
    scores: gl.tensor,
    inputs: Inputs,
    number: gl.tensor,
    start: gl.tensor,
    note: gl.tensor,
    CALL: gl.constexpr,
) -> gl.tensor:
    if CALL.schedule.masked > 0:
        if note & 1:
            place = place_of(number, start, (note >> 7) * 64, scores.shape[1], CALL)
            # `where` would become one selection for each condition.
            SELECT: gl.constexpr = "selp.f32 $0, $1, 0fFF800000, $2;"
            given = [scores, visible(inputs, place, CALL)]
            scores = gl.inline_asm_elementwise(SELECT, "=f,f,b", given, gl.float32, is_pure=True, pack=1)
    return scores


@gluon.jit
def report_nan(sums: gl.tensor, tickets_ptr: gl.tensor, ticket: gl.tensor) -> None:
    """Marks the line to be done again with care. See `jbs_kernels.attention.mend`."""
    probe = gl.sum(sums, 1)
    flags_ptr = tickets_ptr + gl.zeros(probe.shape, gl.int32, probe.type.layout)
    gl.store(flags_ptr + 1, 1, mask=probe != probe)
    gl.store(flags_ptr + 2 + ticket, 1, mask=probe != probe)
