"""What Hopper's backward kernels share: the queries' statistics, and the weights and gradient of a tile of scores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from jbs_kernels.attention import hopper_chunks as chunks
from jbs_kernels.attention.backward import through_score_function
from jbs_kernels.attention.hopper_mask import apply_mask, function_values, select, step_coords
from jbs_kernels.attention.hopper_producer import Pipelines, WorkTile, read_step
from jbs_kernels.attention.scores import run, score_function
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import matrix_of, per_token, store_per_query, tile_offsets
from jbs_kernels.common.constants import LOG2_E
from jbs_kernels.hopper import pipeline, wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M

# Statistic 3 is the lse in base 2. Statistic 1 is `delta` or, in the dQ kernel, `dlse`.
LSE, DELTA = gl.constexpr(3), gl.constexpr(1)


@gluon.jit
def resident_statistic(
    inputs: Inputs, work: WorkTile, INDEX: gl.constexpr, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """One statistic of a warpgroup's queries."""
    rows = work.start + gl.arange(0, WGMMA_M, gl.SliceLayout(1, wgmma.accumulator_layout(CONFIG.block_n)))
    values_ptr = matrix_of(inputs.statistics[INDEX], CALL.statistics[INDEX], work.matrix, CALL.q.length)
    return per_token(values_ptr, CALL.q, rows)


@gluon.jit
def compute_delta(
    inputs: Inputs, work: WorkTile, lse: gl.tensor, pointers: gl.tuple, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """Stores and returns `sum(out * dout) - dlse`: see `jbs.ops.attention.problem.Statistics`."""
    out_ptr, delta_ptr = pointers
    WIDE: gl.constexpr = gl.BlockedLayout([2, 8], [8, 4], [4, 1], [1, 0])
    WIDTH: gl.constexpr = min(CALL.dout.widths[0], 128)
    dlse = resident_statistic(inputs, work, DELTA, CALL, CONFIG)
    tokens = work.start + gl.arange(0, WGMMA_M, gl.SliceLayout(1, WIDE))
    delta, largest = (tokens * 0).to(gl.float32), (tokens * 0).to(gl.float32)
    for first in range(0, CALL.dout.head_dim, WIDTH):
        dims = gl.multiple_of(first, WIDTH) + gl.arange(0, WIDTH, gl.SliceLayout(0, WIDE))[None, :]
        offsets, exists = tile_offsets(CALL.dout, work.matrix, tokens[:, None], dims)
        if CALL.dout.head_dim % WIDTH:
            exists &= dims < CALL.dout.head_dim
        out = gl.load(out_ptr + offsets, mask=exists, other=0.0).to(gl.float32)
        delta += gl.sum(out * gl.load(inputs.dout + offsets, mask=exists, other=0.0).to(gl.float32), 1)
        largest += gl.max(gl.abs(out), 1)
    # With sinks, only an output of 0 shows that a query sees no key, and its dout may be NaN.
    if CALL.sinks is not None:
        delta = gl.where(largest == 0.0, 0.0, delta)
    delta = gl.where(lse == float("inf"), 0.0, gl.convert_layout(delta, lse.type.layout) - dlse)
    store_per_query(delta_ptr, work.matrix, work.start + gl.arange(0, WGMMA_M, lse.type.layout), delta, CALL)
    return delta


@gluon.jit
def step_statistic(
    statistics: gl.tuple, ROW: gl.constexpr, pipes: Pipelines, slot: gl.tensor, CALL: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """The lse (row 0) or `delta` (row 1) of a tile's queries. If those are resident, `statistics` has both."""
    if CALL.schedule.kv_major:
        BY_COLUMN: gl.constexpr = gl.SliceLayout(0, wgmma.accumulator_layout(CONFIG.block_n))
        values = pipes.streamed_tiles[2].index(2 * slot + ROW).load(BY_COLUMN)[None, :]
    else:
        values = statistics[ROW][:, None]
    return values


@gluon.jit
def weights_of(scores: gl.tensor, lse: gl.tensor, CALL: gl.constexpr) -> gl.tensor:
    return gl.exp2(scores * (CALL.scale * LOG2_E) - lse)


@gluon.jit
def issue_recompute(resident: gl.tuple, pipes: Pipelines, count: gl.tensor, CALL: gl.constexpr) -> gl.tuple:
    """Waits for a step's streamed tiles, and issues their products with `resident`, which is (q, dout) or (k, v)."""
    slot = pipeline.consumer_wait(pipes.streamed, count)
    scores = chunks.issue_products(resident[0], chunks.slot_of(pipes.streamed_tiles[0], slot), CALL.k)
    return slot, scores, chunks.issue_products(resident[1], chunks.slot_of(pipes.streamed_tiles[1], slot), CALL.v)


@gluon.jit
def recompute(
    issued: gl.tuple,
    statistics: gl.tuple,
    pipes: Pipelines,
    inputs: Inputs,
    work: WorkTile,
    count: gl.tensor,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Awaits the products of `issue_recompute`. Returns their slot, the kept weights, and the gradient of `q . k`."""
    slot, scores, dweights = issued
    second = chunks.slot_of(pipes.streamed_tiles[1], slot)
    step = read_step(pipes, slot, CONFIG)
    coords = step_coords(work, step, CONFIG.block_n, CALL)
    of_score, of_dropout = function_values(pipes, slot, inputs, work, coords, CALL)
    outputs = score_function(warpgroup_mma_wait(len(second), (scores,)), of_score, coords, CALL)
    scores = apply_mask(outputs[0], inputs, work, step, CALL)
    weights = weights_of(scores, step_statistic(statistics, 0, pipes, slot, CALL, CONFIG), CALL)
    delta = step_statistic(statistics, 1, pipes, slot, CALL, CONFIG)
    # While `dweights` is awaited, there are registers for little more than one float32 tile.
    is_seen = scores != float("-inf")
    if CALL.dropout is None:
        factors = through_score_function(weights, outputs[1:], is_seen, CALL.guards_derivative)
        packed = wgmma.pack_operand(wgmma.as_operand(weights, second[0]))
        pipeline.scheduling_barrier(pipes.streamed, count)
        gradient = factors * (warpgroup_mma_wait(0, (dweights,)) - delta)
        if len(outputs) > 1:
            weights = wgmma.unpack(packed, second[0].dtype)
    else:
        signed = select(run(CALL.dropout, of_dropout, coords, weights)[0], weights, -weights)
        pipeline.scheduling_barrier(pipes.streamed, count)
        weights = gl.maximum(signed, 0.0)
        dscores = weights * CALL.dropout_scale * warpgroup_mma_wait(0, (dweights,)) - gl.abs(signed) * delta
        gradient = through_score_function(dscores, outputs[1:], is_seen, CALL.guards_derivative)
    return slot, weights, gradient
