"""Attention's gradients. Each warpgroup holds 64 tokens of a line's own side, and both meet the same tiles.

As in `jbs_kernels.attention.backward`, the kernels for the queries and for the keys mirror each other.
A line's results leave through the shared memory that its own tokens came in.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from jbs_kernels.attention.backward import scaled
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import matrix_of, per_token
from jbs_kernels.hopper import rings
from jbs_kernels.hopper.feed import Feed, Job, corner, masked, new_feed, next_job, own_tile, plan, report_nan, stream
from jbs_kernels.hopper.forward import opt
from jbs_kernels.hopper.tensor_cores import HEIGHT, as_operand, new_tiles, operand_layout, start_pairing, store, sum_layout, zeros
from jbs_kernels.softmax import LOG2_E


@gluon.jit
def hopper_query_gradient_kernel(
    given: gl.tuple,
    own: gl.tuple,
    other: gl.tuple,
    written: gl.tuple,
    CALL: gl.constexpr,
    OUTS: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    _run(Inputs(*given), own, other, written, CALL, OUTS, TILES)


@gluon.jit
def hopper_key_gradient_kernel(
    given: gl.tuple,
    own: gl.tuple,
    other: gl.tuple,
    written: gl.tuple,
    CALL: gl.constexpr,
    OUTS: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    _run(Inputs(*given), own, other, written, CALL, OUTS, TILES)


@gluon.jit
def _run(
    inputs: Inputs,
    own: gl.tuple,
    other: gl.tuple,
    written: gl.tuple,
    CALL: gl.constexpr,
    OUTS: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    feed = new_feed(own, other, TILES)
    gl.warp_specialize(
        [
            (_sum_lines, (feed, inputs, written, 0, CALL, OUTS, TILES)),
            (_sum_lines, (feed, inputs, written, 1, CALL, OUTS, TILES)),
            (stream, (feed, inputs, other, CALL, TILES)),
            (plan, (feed, inputs, own, written[0], CALL, TILES)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )


@gluon.jit
def _sum_lines(
    feed: Feed,
    inputs: Inputs,
    written: gl.tuple,
    GROUP: gl.constexpr,
    CALL: gl.constexpr,
    OUTS: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    count, lines = 0, 0
    job = next_job(feed, gl.to_tensor(0))
    if GROUP == 1 and opt(TILES, "turns"):
        rings.pass_turn(GROUP)
    while job.ticket >= 0:
        start = job.index * TILES.rows + GROUP * HEIGHT
        sums: gl.tuple = (zeros(CALL.k.padded),)
        statistics: gl.tuple = ()
        if CALL.schedule.flipped:
            sums = sums + (zeros(CALL.v.padded),)
        else:
            rows = start + gl.arange(0, HEIGHT, gl.SliceLayout(1, sum_layout(TILES.columns)))
            for index in gl.static_range(2):
                values_ptr = matrix_of(inputs.statistics[index], CALL.statistics[index], job.matrix, CALL.q.length)
                statistics = statistics + (per_token(values_ptr, CALL.q, rows)[:, None] * (LOG2_E if index == 0 else 1.0),)
        slot = rings.receive(feed.own, lines)
        own = own_tile(feed, 0, slot, GROUP, TILES), own_tile(feed, 1, slot, GROUP, TILES)
        held = own
        if opt(TILES, "rs"):
            held = own[0].load(operand_layout(TILES.columns)), own[1].load(operand_layout(TILES.columns))
        if opt(TILES, "rs1"):
            held = own[0].load(operand_layout(TILES.columns)), own[1]
        for step in range(job.steps):
            sums = _step(sums, held, statistics, feed, inputs, start, count, GROUP, CALL, TILES)
            count += 1
            if step == 0:
                _retire(feed, lines)
        if job.steps <= 0:
            _retire(feed, lines)
        for index in gl.static_range(len(sums)):
            values = scaled(sums, index, inputs, job.matrix, CALL)
            store(written[1 + index], corner(OUTS[index], job.matrix, start), own[index], values)
            if CALL.schedule.guarded:
                report_nan(sums[index], written[0], job.ticket)
        lines += 1
        job = next_job(feed, lines)
    tma.store_wait(0)


@gluon.jit
def _retire(feed: Feed, lines: gl.tensor) -> None:
    """Gives back the last line's slot, once its results have left it."""
    tma.store_wait(0)
    rings.release(feed.own, rings.slot_of(feed.own, lines - 1), lines > 0)


@gluon.jit
def _step(
    sums: gl.tuple,
    held: gl.tuple,
    statistics: gl.tuple,
    feed: Feed,
    inputs: Inputs,
    start: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
    CALL: gl.constexpr,
    TILES: gl.constexpr,
) -> gl.tuple:
    FLIPPED: gl.constexpr = CALL.schedule.flipped
    ACROSS: gl.constexpr = gl.SliceLayout(0, sum_layout(TILES.columns))
    slot = rings.receive(feed.other[0], count)
    first, second = feed.other_tiles[0].index(slot), feed.other_tiles[1].index(slot)
    if opt(TILES, "turns"):
        rings.await_turn(GROUP)
    scores = start_pairing(held[0], first)
    to_weights = start_pairing(held[1], second)
    if opt(TILES, "turns"):
        rings.pass_turn(GROUP)
    note, number = rings.read(feed.notes, 2 * slot), rings.read(feed.notes, 2 * slot + 1)
    scores = masked(warpgroup_mma_wait(1, (scores,)), inputs, number, start, note, CALL)
    lse = feed.other_tiles[2].index(2 * slot).load(ACROSS)[None, :] if FLIPPED else statistics[0]
    weights = gl.exp2(scores * (CALL.fixed_scale * LOG2_E) - lse)
    mean = feed.other_tiles[2].index(2 * slot + 1).load(ACROSS)[None, :] if FLIPPED else statistics[1]
    if FLIPPED and opt(TILES, "early"):
        kept = as_operand(weights, second)
        dv = warpgroup_mma(kept, second, sums[1], is_async=True)
        to_weights = warpgroup_mma_wait(1, (to_weights,))
    else:
        if not opt(TILES, "nowall"):
            rings.receive(feed.other[0], count)
        to_weights = warpgroup_mma_wait(0, (to_weights,))
    to_scores = as_operand(weights * (to_weights - mean), first)
    if FLIPPED:
        if not opt(TILES, "early"):
            kept = as_operand(weights, second)
            dv = warpgroup_mma(kept, second, sums[1], is_async=True)
        dk = warpgroup_mma(to_scores, first, sums[0], is_async=True)
        done = warpgroup_mma_wait(0, (dk, dv, to_scores, kept))
        sums = done[0], done[1]
    else:
        dq = warpgroup_mma(to_scores, first, sums[0], is_async=True)
        sums = (warpgroup_mma_wait(0, (dq, to_scores))[0],)
    rings.release(feed.other[0], slot)
    return sums


@gluon.jit
def hopper_fused_gradient_kernel(
    given: gl.tuple,
    own: gl.tuple,
    other: gl.tuple,
    written: gl.tuple,
    CALL: gl.constexpr,
    OUTS: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    inputs = Inputs(*given)
    feed = new_feed(own, other, TILES)
    shared = gl.allocate_shared_memory(own[0].dtype, [4, HEIGHT, TILES.columns], feed.own_tiles[0].layout), new_tiles(2, written[3])
    gl.warp_specialize(
        [
            (_fused_lines, (feed, shared, inputs, written, 0, CALL, OUTS, TILES)),
            (_fused_lines, (feed, shared, inputs, written, 1, CALL, OUTS, TILES)),
            (stream, (feed, inputs, other, CALL, TILES)),
            (plan, (feed, inputs, own, written[0], CALL, TILES)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )


@gluon.jit
def _fused_lines(feed, shared, inputs, written, GROUP: gl.constexpr, CALL: gl.constexpr, OUTS: gl.constexpr, TILES: gl.constexpr) -> None:
    ACROSS: gl.constexpr = gl.SliceLayout(0, sum_layout(TILES.columns))
    count, lines = 0, 0
    job = next_job(feed, gl.to_tensor(0))
    staging = shared[1].index(GROUP)
    while job.ticket >= 0:
        start = job.index * TILES.rows + GROUP * HEIGHT
        dk, dv = zeros(CALL.k.padded), zeros(CALL.v.padded)
        rings.receive(feed.own, lines)
        k, v = own_tile(feed, 0, 0, GROUP, TILES), own_tile(feed, 1, 0, GROUP, TILES)
        for _step_number in range(job.steps):
            slot = rings.receive(feed.other[0], count)
            q, g = feed.other_tiles[0].index(slot), feed.other_tiles[1].index(slot)
            scores = start_pairing(k, q)
            to_weights = start_pairing(v, g)
            note, number = rings.read(feed.notes, 2 * slot), rings.read(feed.notes, 2 * slot + 1)
            scores = masked(warpgroup_mma_wait(1, (scores,)), inputs, number, start, note, CALL)
            weights = gl.exp2(scores * (CALL.fixed_scale * LOG2_E) - feed.other_tiles[2].index(2 * slot).load(ACROSS)[None, :])
            mean = feed.other_tiles[2].index(2 * slot + 1).load(ACROSS)[None, :]
            if opt(TILES, "early"):
                dv = warpgroup_mma(as_operand(weights, g), g, dv, is_async=True)
                to_weights = warpgroup_mma_wait(1, (to_weights,))
            else:
                rings.receive(feed.other[0], count)
                to_weights = warpgroup_mma_wait(0, (to_weights,))
            exact = weights * (to_weights - mean)
            if not opt(TILES, "early"):
                dv = warpgroup_mma(as_operand(weights, g), g, dv, is_async=True)
            shared[0].index(count % 2 * 2 + GROUP).store(exact.to(q.dtype))
            fence_async_shared()
            tma.store_wait(0)
            rings.meet()
            dq = zeros(HEIGHT)
            for group in gl.static_range(2):
                left = shared[0].index(count % 2 * 2 + group).permute((1, 0))
                right = own_tile(feed, 0, 0, group, TILES).slice(GROUP * HEIGHT, HEIGHT, 1)
                dq = warpgroup_mma(left, right, dq, use_acc=group > 0, is_async=True)
            dk = warpgroup_mma(as_operand(exact, q), q, dk, is_async=True)
            dq = warpgroup_mma_wait(1, (dq,))
            staging.store(dq)
            fence_async_shared()
            at = corner(OUTS[2], number, (note >> 7) * 64)
            tma.async_atomic_add(written[3], (at[0], at[1], at[2], GROUP * HEIGHT), staging)
            dk, dv = warpgroup_mma_wait(0, (dk, dv))
            rings.release(feed.other[0], slot)
            count += 1
        rings.release(feed.own, 0)
        sums = dk, dv
        for index in gl.static_range(2):
            tma.store_wait(0)
            tile = staging._reinterpret(k.dtype, k.shape, k.layout)
            store(written[1 + index], corner(OUTS[index], job.matrix, start), tile, scaled(sums, index, inputs, job.matrix, CALL))
        lines += 1
        job = next_job(feed, lines)
    tma.store_wait(0)
