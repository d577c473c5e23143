"""Masks a warpgroup's tile of scores, and reports NaN that may have come through the mask."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jbs_kernels.attention.hopper_producer import Job, Step
from jbs_kernels.attention.mask import visible
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import Place
from jbs_kernels.hopper.wgmma import WGMMA_M, accumulator_layout


@gluon.jit
def place_of(job: Job, number: gl.tensor, position: gl.tensor, COLUMNS: gl.constexpr, CALL: gl.constexpr) -> Place:
    """A warpgroup's tile, in the layout of its sums."""
    down = job.start + gl.arange(0, WGMMA_M, gl.SliceLayout(1, accumulator_layout(COLUMNS)))[:, None]
    lanes = gl.arange(0, COLUMNS, gl.SliceLayout(0, accumulator_layout(COLUMNS)))
    # Two bits of a column come from the thread. Unless they are hidden, LLVM keeps each column in a register for good.
    first = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [position + (lanes & 6)], gl.int32, True, 1)
    across = gl.max_contiguous(gl.multiple_of(first & (6 - COLUMNS) | lanes & -7, 2), 2)[None, :]
    if CALL.schedule.flipped:
        place = Place(number, number, position, job.start, across, down)
    else:
        place = Place(number, number, job.start, position, down, across)
    return place


@gluon.jit
def masked(scores: gl.tensor, inputs: Inputs, job: Job, step: Step, CALL: gl.constexpr) -> gl.tensor:
    if CALL.schedule.masked > 0:
        if step.is_masked:
            number = step.number if CALL.schedule.members > 1 else job.matrix
            seen = visible(inputs, place_of(job, number, step.position, scores.shape[1], CALL), CALL)
            # Minus infinity where not seen. `where` would become one selection for each condition of the mask.
            SELECT: gl.constexpr = "selp.f32 $0, $1, 0fFF800000, $2;"
            scores = gl.inline_asm_elementwise(SELECT, "=f,f,b", [scores, seen], gl.float32, True, 1)
    return scores


@gluon.jit
def report_nan(sums: gl.tensor, tickets_ptr: gl.tensor, job: Job) -> None:
    """Marks the line for `jbs_kernels.attention.mend` if it has NaN."""
    probe = gl.sum(sums, 1)
    flags_ptr = tickets_ptr + gl.zeros(probe.shape, gl.int32, probe.type.layout)
    gl.store(flags_ptr + 1, 1, mask=probe != probe)
    gl.store(flags_ptr + 2 + job.ticket, 1, mask=probe != probe)
