"""Attention's forward pass. Each warpgroup holds 64 queries of a line, and both meet the same keys.

A step starts two products, its own scores and the last step's weights times their values, and works out
the softmax while they run. That holds across lines too: the first step of a line finishes the one before.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention.forward import finish, store_per_query, weigh
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.hopper import rings
from jbs_kernels.hopper.feed import (
    Feed,
    Job,
    corner,
    masked,
    new_feed,
    next_job,
    own_tile,
    place_of,
    plan,
    report_nan,
    stream,
)
from jbs_kernels.hopper.tensor_cores import (
    HEIGHT,
    as_operand,
    new_tiles,
    operand_layout,
    paired,
    unpaired,
    start_pairing,
    store,
    sum_layout,
    zeros,
)


@gluon.constexpr_function
def opt(tiles, name):
    return name in tiles.options


@gluon.jit
def hopper_attention_kernel(
    given: gl.tuple,
    own: gl.tuple,
    other: gl.tuple,
    written: gl.tuple,
    peak_ptr: gl.tensor,
    total_ptr: gl.tensor,
    CALL: gl.constexpr,
    OUTS: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    inputs = Inputs(*given)
    tickets_ptr, out = written
    feed = new_feed(own, other, TILES)
    results = (tickets_ptr, out, new_tiles(TILES.rows // HEIGHT, out), peak_ptr, total_ptr)
    gl.warp_specialize(
        [
            (_attend, (feed, inputs, results, 0, CALL, OUTS, TILES)),
            (_attend, (feed, inputs, results, 1, CALL, OUTS, TILES)),
            (stream, (feed, inputs, other, CALL, TILES)),
            (plan, (feed, inputs, own, tickets_ptr, CALL, TILES)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )


@gluon.jit
def _attend(
    feed: Feed,
    inputs: Inputs,
    results: gl.tuple,
    GROUP: gl.constexpr,
    CALL: gl.constexpr,
    OUTS: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    """The first step has no values to add and the last has no keys. They multiply whatever is there, and drop it."""
    none = gl.zeros([HEIGHT], gl.float32, gl.SliceLayout(1, sum_layout(TILES.columns)))
    weights = paired(as_operand(zeros(TILES.columns), feed.other_tiles[1].index(0)))
    mixed, peak, total = zeros(CALL.v.padded), none, none
    count, lines = 0, 0
    last = Job(gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0))
    if GROUP == 1 and not opt(TILES, "free"):
        rings.pass_turn(GROUP)
    while last.ticket >= 0:
        job = next_job(feed, lines)
        exists = job.ticket >= 0
        slot = rings.receive(feed.own, lines, exists)
        q = own_tile(feed, 0, slot, GROUP, TILES)
        if not opt(TILES, "ss"):
            q = q.load(operand_layout(TILES.columns))
            rings.release(feed.own, slot)
        mixed, weights, _, new_peak, new_total = _step(
            (mixed, weights, none - float("inf"), none), q, feed, inputs, job, count, exists, lines > 0, GROUP, CALL, TILES
        )
        if lines > 0:
            _store((mixed, peak, total), inputs, last, results, GROUP, CALL, OUTS, TILES)
        mixed, peak, total = zeros(CALL.v.padded), new_peak, new_total
        count += 1
        for _step_number in range(1, job.steps):
            mixed, weights, shrink, peak, total = _step(
                (mixed, weights, peak, total), q, feed, inputs, job, count, True, True, GROUP, CALL, TILES
            )
            if opt(TILES, "lazy") or opt(TILES, "skip"):
                mixed = _shrunk(mixed, _beside(shrink, mixed))
            else:
                mixed *= _beside(shrink, mixed)[:, None]
            count += 1
        if opt(TILES, "ss"):
            rings.release(feed.own, slot)
        last = job
        lines += 1
    tma.store_wait(0)


@gluon.jit
def _beside(values: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """A value for each row, in the layout of `tile`."""
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)


@gluon.constexpr_function
def _rescaling(n: int) -> tuple[str, str]:
    """The text and the constraints of PTX for a thread's `n` sums. Its first and third factors are of its two rows."""
    test = f"setp.neu.f32 p, ${2 * n}, 1.0; setp.neu.or.f32 p, ${2 * n + 2}, 1.0, p; vote.sync.any.pred p, p, -1;"
    products = " ".join(f"mul.f32 ${i}, ${i}, ${2 * n + i};" for i in range(n))
    constraints = ["=f"] * n + list(map(str, range(n))) + ["f"] * n
    return f"{{ .reg .pred p; {test} @!p bra.uni done; {products} done: }}", ",".join(constraints)


@gluon.jit
def _shrunk(mixed: gl.tensor, shrink: gl.tensor) -> gl.tensor:
    """`mixed * shrink[:, None]`, which a warp skips if its factors are all 1. Gluon has no branch for one warp."""
    N: gl.constexpr = mixed.shape[1] // 2
    PTX: gl.constexpr = _rescaling(N)
    return gl.inline_asm_elementwise(PTX[0], PTX[1], [mixed, shrink[:, None]], gl.float32, is_pure=False, pack=N)


@gluon.jit
def _step(
    state: gl.tuple,
    q: gl.tensor,
    feed: Feed,
    inputs: Inputs,
    job: Job,
    count: gl.tensor,
    has_keys: gl.tensor,
    has_values: gl.tensor,
    GROUP: gl.constexpr,
    CALL: gl.constexpr,
    TILES: gl.constexpr,
) -> gl.tuple:
    mixed, weights, peak, total = state
    k_slot = rings.receive(feed.other[0], count, has_keys)
    note = gl.where(has_keys, rings.read(feed.notes, 2 * k_slot), 0)
    if not opt(TILES, "free"):
        rings.await_turn(GROUP)
    scores = start_pairing(q, feed.other_tiles[0].index(k_slot))
    v_slot = rings.receive(feed.other[1], count - 1, has_values)
    v = feed.other_tiles[1].index(v_slot)
    mixed = warpgroup_mma(unpaired(weights, v), v, mixed, is_async=True)
    if not opt(TILES, "free"):
        rings.pass_turn(GROUP)
    scores = warpgroup_mma_wait(1, (scores,))
    rings.release(feed.other[0], k_slot)
    scores = masked(scores, inputs, job.matrix, job.index * TILES.rows + GROUP * HEIGHT, note, CALL)
    exact, shrink, peak, total = weigh(scores, peak, total, CALL, 2 if opt(TILES, "lazy") else 0)
    if not opt(TILES, "nowall"):
        rings.receive(feed.other[1], count - 1, has_values)  # Long over, but ptxas cannot lift the next wait past it.
    mixed = warpgroup_mma_wait(0, (mixed,))
    rings.release(feed.other[1], v_slot, has_values)
    return mixed, paired(as_operand(exact, v)), shrink, peak, total


@gluon.jit
def _store(
    state: gl.tuple,
    inputs: Inputs,
    job: Job,
    results: gl.tuple,
    GROUP: gl.constexpr,
    CALL: gl.constexpr,
    OUTS: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    tickets_ptr, out, staging, peak_ptr, total_ptr = results
    mixed, peak, total = state
    peak = _beside(gl.where(job.steps > 0, peak, float("-inf")), mixed)
    total = _beside(gl.where(job.steps > 0, total, 0.0), mixed)
    start = job.index * TILES.rows + GROUP * HEIGHT
    place = place_of(job.matrix, start, 0, CALL.v.padded, CALL)
    values, peak, total = finish((mixed, peak, total), inputs, place, 0, CALL)
    tma.store_wait(0)
    store(out, corner(OUTS[0], job.matrix, start), staging.index(GROUP), values)
    rows = gl.max(place.rows, 1)
    store_per_query(peak_ptr, job.matrix, rows, gl.max(peak, 1), CALL)
    store_per_query(total_ptr, job.matrix, rows, gl.max(total, 1), CALL)
    if CALL.schedule.guarded:
        report_nan(values, tickets_ptr, job.ticket)
