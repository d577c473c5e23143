"""Takes a program through the tiles of its line.

The tiles that need masking come first, and the full ones branch past the mask. A line is done at full speed, and again
with care only if NaN comes out. Care mends two things that would slow every step:

- A masked weight is 0, but 0 times NaN is NaN. So NaN in one token would reach the rows that do not see it.
- In a plain call a weight is `exp2(product * gain - peak)`, in one multiply-add. Its relative error is about 1e-7 times
  the score, so a row with a score beyond `LARGE_SCORE` is made NaN. With care, the score is rounded first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import matrix_of, place_at
from jbs_kernels.common.access import clamp

# Up to this, the error of a plain call's weights is below their rounding to 16 bits.
LARGE_SCORE = tl.constexpr(2048.0)


class Line(NamedTuple):
    matrix: tl.tensor  # of the result
    number: tl.tensor  # the first that is summed into it
    index: tl.tensor
    start: tl.tensor  # its first token
    split: tl.tensor  # which share of the steps this program takes
    route: tl.tuple  # that of `number`


@triton.jit
def line_of(program: tl.tensor, inputs: Inputs, CALL: tl.constexpr, CONFIG: tl.constexpr) -> Line:
    """Programs run through a band of matrices together, which then stays in L2, starting at the causal long end."""
    PER_BAND: tl.constexpr = CONFIG.swizzle * CALL.schedule.lines * CONFIG.num_splits
    first = program // PER_BAND * CONFIG.swizzle
    within = program % PER_BAND
    size = tl.minimum(CALL.schedule.matrices - first, CONFIG.swizzle)
    matrix = first + within % size
    index = within // size // CONFIG.num_splits
    PACKS: tl.constexpr = (CALL.group + CONFIG.pack_gqa - 1) // CONFIG.pack_gqa
    number = matrix * CALL.schedule.members
    if CONFIG.pack_gqa > 1:
        number = matrix // PACKS * CALL.group + matrix % PACKS * CONFIG.pack_gqa
    if CALL.schedule.ranked:
        index = tl.load(matrix_of(inputs.ranks, CALL.schedule.records, number, CALL.schedule.lines) + index)
    elif not CALL.schedule.flipped:
        index = CALL.schedule.lines - 1 - index
    split = within // size % CONFIG.num_splits
    route = route_of(inputs, number, index, split, CALL.schedule, CONFIG)
    return Line(matrix, number, index, index * CONFIG.block_m, split, route)


@triton.jit
def route_of(
    inputs: Inputs, number: tl.tensor, index: tl.tensor, split: tl.tensor, PLAN: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """A line's spans, the range of turns that one split takes, and the first tile in that."""
    SPANS: tl.constexpr = PLAN.spans
    record_ptr = matrix_of(inputs.records, PLAN.records, number, PLAN.lines * 2 * SPANS) + index * (2 * SPANS)
    spans: tl.tuple = ()
    for span in tl.static_range(SPANS):
        spans = spans + ((tl.load(record_ptr + span), tl.load(record_ptr + SPANS + span)),)
    begin, end = 0, spans[SPANS - 1][0] * PLAN.turns
    if CONFIG.num_splits > 1:
        share = tl.cdiv(end, CONFIG.num_splits)
        begin, end = share * split, tl.minimum(end, share * (split + 1))
    return spans, begin, end, tile_at(inputs, spans, number, begin // PLAN.turns, PLAN)


@triton.jit
def main_loop(
    STEP: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    inputs: Inputs,
    line: Line,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
    CAREFUL: tl.constexpr,
    NARROW: tl.constexpr,
) -> tl.tuple:
    """Folds `STEP(state, held, inputs, place, masked, CALL, CAREFUL)` over this program's share of the line.

    Members that share a plan take turns in one pipelined loop. A `NARROW` walk takes each tile in pieces of 16 columns.
    It is slower, but needs so few registers that the fast walk of the same kernel keeps all it had.
    """
    PLAN: tl.constexpr = CALL.schedule
    TURNS: tl.constexpr = PLAN.turns
    for member in range(PLAN.members // TURNS):
        number = line.number + member
        if PLAN.shared:
            spans, begin, end, tile = line.route
        else:
            spans, begin, end, tile = route_of(inputs, number, line.index, line.split, PLAN, CONFIG)
        if NARROW:
            PIECES: tl.constexpr = CONFIG.block_n // 16
            for piece in tl.range(begin * PIECES, end * PIECES, num_stages=1):
                first = tile_at(inputs, spans, number, piece // PIECES // TURNS, PLAN) * CONFIG.block_n
                owner = number + piece // PIECES % TURNS
                part = place_at(owner, line.start, first + piece % PIECES * 16, CALL, CONFIG, PIECES)
                state = STEP(state, held, inputs, part, PLAN.masked > 0, CALL, CAREFUL)
        elif begin < end:  # Without this, ptxas sees zeros written to sums in flight, and serialises the products.
            for turn in tl.range(begin, end, num_stages=1 if CAREFUL else None):
                if PLAN.order is None:
                    tile = tile_at(inputs, spans, number, turn // TURNS, PLAN)
                place = place_at(number + turn % TURNS, line.start, tile * CONFIG.block_n, CALL, CONFIG)
                if PLAN.order is not None:  # A step early, or the lookup would take a stage of the pipeline.
                    tile = tile_at(inputs, spans, number, (turn + 1) // TURNS, PLAN)
                if CAREFUL or PLAN.masked == 0 or PLAN.masked == PLAN.spans:
                    state = STEP(state, held, inputs, place, PLAN.masked > 0, CALL, CAREFUL)
                else:
                    state = STEP(state, held, inputs, place, turn // TURNS < spans[PLAN.masked - 1][0], CALL, CAREFUL)
    return state


@triton.jit
def has_nan(probe: tl.tensor) -> tl.tensor:
    return tl.max((probe != probe).to(tl.int32)) > 0


@triton.jit
def tile_at(inputs: Inputs, spans: tl.tuple, number: tl.tensor, step: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    place = step + spans[0][1]
    for span in tl.static_range(1, len(spans)):
        place = tl.where(step >= spans[span - 1][0], step + spans[span][1], place)
    if PLAN.order is not None:
        place = tl.load(matrix_of(inputs.order, PLAN.order, number, PLAN.places) + clamp(place, PLAN.places - 1))
    return place
