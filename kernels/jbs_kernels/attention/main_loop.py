"""The portable main loop, which takes a program through the tiles of its tile row, and the tile scheduler.

The tiles that need masking come first, and the full ones branch past the mask. A tile row runs in the fast loop, and
runs again on the safe path (`SAFE`) only if its result has NaN. This NaN retry deals with two cases whose handling
would otherwise slow every step:

- A masked weight is 0, but 0 times NaN is NaN. In the fast loop, NaN in one token therefore reaches rows that do not
  see it. The safe path zeroes such a token.
- With `Call.folds_scale`, a weight is `exp2(product * scale_log2 - row_max)`, in one multiply-add. Its relative error
  is about 1e-7 times the score, so the fast loop sets a row to NaN if its `row_max` is beyond `LARGE_SCORE`. The safe
  path rounds the score before it subtracts `row_max`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import matrix_of, tile_coords
from jbs_kernels.common.access import clamp

# Up to this score, the error from folding the scale into exp2 is below the weights' rounding to 16 bits.
LARGE_SCORE = tl.constexpr(2048.0)


class TileRow(NamedTuple):
    """The work of one program."""

    matrix: tl.tensor  # of the result
    batch_head: tl.tensor  # the first batch-head that is summed into that matrix
    index: tl.tensor  # among the matrix's tile rows
    start: tl.tensor  # its first resident token
    split: tl.tensor  # split-KV: which share of the steps this program takes
    loop_range: tl.tuple  # what `loop_range_of` returns for `batch_head`


@triton.jit
def tile_row_of(program: tl.tensor, inputs: Inputs, CALL: tl.constexpr, CONFIG: tl.constexpr) -> TileRow:
    """Maps a program id, or a persistent kernel's work index, to its tile row.

    Consecutive programs work on one swizzle group of matrices, so that the group's streamed tokens stay in L2. The
    longest tile rows go first: by `row_order` if there is one, and otherwise as if the mask were causal. A paged
    cache's work items are in that order already.
    """
    PER_MATRIX: tl.constexpr = CALL.schedule.tile_rows * CONFIG.num_splits
    LAST: tl.constexpr = max(CALL.schedule.matrices - CONFIG.last_group, 0) // CONFIG.swizzle * CONFIG.swizzle
    first_matrix = tl.minimum(program // (CONFIG.swizzle * PER_MATRIX) * CONFIG.swizzle, LAST)
    within = program - first_matrix * PER_MATRIX
    group_size = tl.where(first_matrix == LAST, CALL.schedule.matrices - LAST, CONFIG.swizzle)
    matrix = first_matrix + within % group_size
    index = within // group_size // CONFIG.num_splits
    PACKS: tl.constexpr = (CALL.group + CONFIG.pack_gqa - 1) // CONFIG.pack_gqa
    batch_head = matrix * CALL.schedule.num_summed
    if CONFIG.pack_gqa > 1:
        batch_head = matrix // PACKS * CALL.group + matrix % PACKS * CONFIG.pack_gqa
    if CALL.schedule.longest_first:
        index = tl.load(
            matrix_of(inputs.row_order, CALL.schedule.span_table, batch_head, CALL.schedule.tile_rows) + index
        )
    elif not CALL.schedule.kv_major and CALL.paging is None:
        index = CALL.schedule.tile_rows - 1 - index
    split = within // group_size % CONFIG.num_splits
    loop_range = loop_range_of(inputs, batch_head, index, split, CALL.schedule, CONFIG)
    return TileRow(matrix, batch_head, index, index * CONFIG.block_m, split, loop_range)


@triton.jit
def loop_range_of(
    inputs: Inputs, batch_head: tl.tensor, index: tl.tensor, split: tl.tensor, SCHED: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Reads a tile row's plan, and returns `(spans, begin, end, first tile)`.

    Each span is a pair `(end, shift)`, as in `jbs.masks.plan.Plan`. `begin` and `end` bound the loop iterations that
    this split takes, and each tile takes one iteration for each of `SCHED.loop_heads`.
    """
    SPANS: tl.constexpr = SCHED.num_spans
    row_ptr = matrix_of(inputs.span_table, SCHED.span_table, batch_head, SCHED.tile_rows * 2 * SPANS) + index * (
        2 * SPANS
    )
    spans: tl.tuple = ()
    for span in tl.static_range(SPANS):
        spans = spans + ((tl.load(row_ptr + span), tl.load(row_ptr + SPANS + span)),)
    begin, end = 0, spans[SPANS - 1][0] * SCHED.loop_heads
    if CONFIG.num_splits > 1:
        per_split = tl.cdiv(end, CONFIG.num_splits)
        begin, end = per_split * split, tl.minimum(end, per_split * (split + 1))
    return spans, begin, end, tile_at(inputs, spans, batch_head, begin // SCHED.loop_heads, SCHED)


@triton.jit
def main_loop(
    STEP: tl.constexpr,
    state: tl.tuple,
    resident: tl.tuple,
    inputs: Inputs,
    tile_row: TileRow,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
    SAFE: tl.constexpr,
    USE_SUBTILES: tl.constexpr,
) -> tl.tuple:
    """Runs `state = STEP(state, resident, inputs, coords, masked, CALL, SAFE)` on each of this program's tiles.

    Batch-heads that are summed into one result and share a plan are interleaved in one pipelined loop. With
    `USE_SUBTILES`, each tile is taken 16 streamed tokens at a time. That is slower, but needs so few registers that the
    fast loop in the same kernel loses none to it.
    """
    SCHED: tl.constexpr = CALL.schedule
    HEADS: tl.constexpr = SCHED.loop_heads
    for summand in range(SCHED.num_summed // HEADS):
        batch_head = tile_row.batch_head + summand
        if SCHED.shares_plan:
            spans, begin, end, tile = tile_row.loop_range
        else:
            spans, begin, end, tile = loop_range_of(inputs, batch_head, tile_row.index, tile_row.split, SCHED, CONFIG)
        if USE_SUBTILES:
            SUBTILES: tl.constexpr = CONFIG.block_n // 16
            for subtile in tl.range(begin * SUBTILES, end * SUBTILES, num_stages=1):
                tile_start = tile_at(inputs, spans, batch_head, subtile // SUBTILES // HEADS, SCHED) * CONFIG.block_n
                subtile_head = batch_head + subtile // SUBTILES % HEADS
                subtile_coords = tile_coords(
                    subtile_head, tile_row.start, tile_start + subtile % SUBTILES * 16, CALL, CONFIG, SUBTILES
                )
                state = STEP(state, resident, inputs, subtile_coords, SCHED.masked_spans > 0, CALL, SAFE)
        # Without this test, ptxas sees zeros written to accumulators that are in flight, and serialises the MMAs.
        elif begin < end:
            for i in tl.range(begin, end, num_stages=1 if SAFE else None):
                if SCHED.tile_list is None:
                    tile = tile_at(inputs, spans, batch_head, i // HEADS, SCHED)
                coords = tile_coords(batch_head + i % HEADS, tile_row.start, tile * CONFIG.block_n, CALL, CONFIG)
                # Look up the next tile a step early, or the lookup would take a stage of the pipeline.
                if SCHED.tile_list is not None:
                    tile = tile_at(inputs, spans, batch_head, (i + 1) // HEADS, SCHED)
                if SAFE or SCHED.masked_spans == 0 or SCHED.masked_spans == SCHED.num_spans:
                    state = STEP(state, resident, inputs, coords, SCHED.masked_spans > 0, CALL, SAFE)
                else:
                    state = STEP(
                        state, resident, inputs, coords, i // HEADS < spans[SCHED.masked_spans - 1][0], CALL, SAFE
                    )
    return state


@triton.jit
def has_nan(chunks: tl.tuple) -> tl.tensor:
    checksum = tl.sum(chunks[0], 1)
    for chunk in tl.static_range(1, len(chunks)):
        checksum += tl.sum(chunks[chunk], 1)
    return tl.max((checksum != checksum).to(tl.int32)) > 0


@triton.jit
def tile_at(inputs: Inputs, spans: tl.tuple, batch_head: tl.tensor, step: tl.tensor, SCHED: tl.constexpr) -> tl.tensor:
    """The index of the streamed tile that a tile row visits at `step`. Each of `spans` is `(end, shift)`."""
    position = step + spans[0][1]
    for span in tl.static_range(1, len(spans)):
        position = tl.where(step >= spans[span - 1][0], step + spans[span][1], position)
    if SCHED.tile_list is not None:
        position = tl.load(
            matrix_of(inputs.tile_list, SCHED.tile_list, batch_head, SCHED.tile_list_length)
            + clamp(position, SCHED.tile_list_length - 1)
        )
    return position
