"""Takes a program through the tiles of its line.

The tiles that need masking come first, and the full ones branch past the mask. A masked weight is 0,
but 0 times NaN is NaN, and clearing unused tokens would take them through the registers. So a line
is done at full speed, and again with care only if NaN comes out.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.access import clamp
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import matrix_of, place_at


class Line(NamedTuple):
    matrix: tl.tensor  # of the result
    number: tl.tensor  # the first that is summed into it
    index: tl.tensor
    start: tl.tensor  # its first token
    split: tl.tensor  # which share of the steps this program takes
    route: tl.tuple  # that of `number`


@triton.jit
def line_of(program: tl.tensor, inputs: Inputs, CALL: tl.constexpr, TILES: tl.constexpr) -> Line:
    """Programs run through a band of matrices together, which then stays in L2, starting at the causal long end."""
    PER_BAND: tl.constexpr = TILES.band * CALL.schedule.lines * TILES.splits
    first = program // PER_BAND * TILES.band
    within = program % PER_BAND
    size = tl.minimum(CALL.schedule.matrices - first, TILES.band)
    matrix = first + within % size
    index = within // size // TILES.splits
    PACKS: tl.constexpr = (CALL.group + TILES.heads - 1) // TILES.heads
    number = matrix * CALL.schedule.members
    if TILES.heads > 1:
        number = matrix // PACKS * CALL.group + matrix % PACKS * TILES.heads
    if CALL.schedule.ranked:
        index = tl.load(matrix_of(inputs.ranks, CALL.schedule.records, number, CALL.schedule.lines) + index)
    elif not CALL.schedule.flipped:
        index = CALL.schedule.lines - 1 - index
    split = within // size % TILES.splits
    route = route_of(inputs, number, index, split, CALL.schedule, TILES)
    return Line(matrix, number, index, index * TILES.rows, split, route)


@triton.jit
def route_of(
    inputs: Inputs, number: tl.tensor, index: tl.tensor, split: tl.tensor, PLAN: tl.constexpr, TILES: tl.constexpr
) -> tl.tuple:
    """A line's spans, the range of turns that one split takes, and the first tile in that."""
    SPANS: tl.constexpr = PLAN.spans
    record_ptr = matrix_of(inputs.records, PLAN.records, number, PLAN.lines * 2 * SPANS) + index * (2 * SPANS)
    spans: tl.tuple = ()
    for span in tl.static_range(SPANS):
        spans = spans + ((tl.load(record_ptr + span), tl.load(record_ptr + SPANS + span)),)
    begin, end = 0, spans[SPANS - 1][0] * PLAN.turns
    if TILES.splits > 1:
        share = tl.cdiv(end, TILES.splits)
        begin, end = share * split, tl.minimum(end, share * (split + 1))
    return spans, begin, end, tile_at(inputs, spans, number, begin // PLAN.turns, PLAN)


@triton.jit
def walk(
    STEP: tl.constexpr,
    blank: tl.tuple,
    held: tl.tuple,
    inputs: Inputs,
    line: Line,
    CALL: tl.constexpr,
    TILES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """Folds `STEP(state, held, inputs, place, masked, CALL, CAREFUL)` over the line, starting from `blank`.

    With `CAREFUL`, the line is done with care from the start.
    """
    state = _sweep(STEP, blank, held, inputs, line, CALL, TILES, CAREFUL)
    if CALL.schedule.guarded and not CAREFUL:
        probe = tl.sum(state[0], 1)
        if CALL.schedule.flipped:
            probe += tl.sum(state[1], 1)
        if tl.max((probe != probe).to(tl.int32)) > 0:
            state = _sweep(STEP, blank, held, inputs, line, CALL, TILES, True)
    return state


@triton.jit
def _sweep(
    STEP: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    inputs: Inputs,
    line: Line,
    CALL: tl.constexpr,
    TILES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """Does this program's share of the line. Members that share a plan take turns in one pipelined loop."""
    PLAN: tl.constexpr = CALL.schedule
    TURNS: tl.constexpr = PLAN.turns
    for member in range(PLAN.members // TURNS):
        number = line.number + member
        if PLAN.shared:
            spans, begin, end, tile = line.route
        else:
            spans, begin, end, tile = route_of(inputs, number, line.index, line.split, PLAN, TILES)
        if begin < end:  # Without this, ptxas sees zeros written to sums in flight, and serialises the products.
            for turn in tl.range(begin, end, num_stages=1 if CAREFUL else None):
                if PLAN.order is None:
                    tile = tile_at(inputs, spans, number, turn // TURNS, PLAN)
                place = place_at(number + turn % TURNS, line.start, tile * TILES.columns, CALL, TILES)
                if PLAN.order is not None:  # A step early, or the lookup would take a stage of the pipeline.
                    tile = tile_at(inputs, spans, number, (turn + 1) // TURNS, PLAN)
                if CAREFUL or PLAN.masked == 0 or PLAN.masked == PLAN.spans:
                    state = STEP(state, held, inputs, place, PLAN.masked > 0, CALL, CAREFUL)
                else:
                    state = STEP(state, held, inputs, place, turn // TURNS < spans[PLAN.masked - 1][0], CALL, CAREFUL)
    return state


@triton.jit
def tile_at(inputs: Inputs, spans: tl.tuple, number: tl.tensor, step: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    place = step + spans[0][1]
    for span in tl.static_range(1, len(spans)):
        place = tl.where(step >= spans[span - 1][0], step + spans[span][1], place)
    if PLAN.order is not None:
        place = tl.load(matrix_of(inputs.order, PLAN.order, number, PLAN.places) + clamp(place, PLAN.places - 1))
    return place
