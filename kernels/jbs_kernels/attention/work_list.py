"""Lists the work of paged attention on the device, so that the time follows the keys that are really there.

A tile row is some consecutive rows of one sequence. A work item is a tile row, or one split of a tile row that has far
more steps than its share (split-KV). One program lists first the tile rows, in a scratch array, and then the items.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.plan import tiles_reached
from jbs_kernels.attention.work_items import ITEM_FIELDS

# A tile row's segment, start, end, first key and last key. Its spans' ends and shifts follow them.
ROW_FIELDS = tl.constexpr(5)
# The threads that share the tokens of a tile row. More would spend their time on shuffles.
LANES = tl.constexpr(8)


@triton.jit
def paged_work_list_kernel(
    bounds: tl.tuple,
    is_bad_ptr: tl.tensor,
    intervals: tl.tuple,
    items_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Writes `PagedInputs.items`, their span table, and `PagedInputs.counts`.

    `bounds` points to the segments' first tokens, or is () if each has one. `intervals` points to each token's
    (start, stop) for each term of the mask. The program takes `CONFIG.block_n` segments at a time, and `CONFIG.block_m`
    tile rows.
    """
    num_rows, total, longest = tl.zeros((), tl.int32), tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    ROWS: tl.constexpr = min(CONFIG.block_m, 64 if len(bounds) else 256)
    for block in range(0, X.segments, CONFIG.block_n):
        if len(bounds):
            segments = block + tl.arange(0, CONFIG.block_n)
            tokens = _first_token(bounds, segments + 1, X) - _first_token(bounds, segments, X)
            is_served = (tokens >= X.fewest) & (tokens <= X.most)
            ends = tl.cumsum(tl.where(is_served, tl.cdiv(tokens * X.pack_gqa, X.block_m), 0))
            count = tl.max(ends)
        else:
            EACH: tl.constexpr = (X.pack_gqa + X.block_m - 1) // X.block_m
            count = tl.minimum(X.segments - block, CONFIG.block_n) * EACH
        for first in range(0, count, ROWS):
            numbers = first + tl.arange(0, ROWS)
            if len(bounds):
                is_before = ends[:, None] <= numbers[None, :]
                segment = block + tl.sum(is_before.to(tl.int32), 0)
                within = numbers - tl.max(tl.where(is_before, ends[:, None], 0), 0)
            else:
                segment, within = block + numbers // EACH, numbers % EACH
            fields = _tile_row(bounds, intervals, segment, within, numbers < count, X)
            for field in tl.static_range(len(fields)):
                tl.store(scratch_ptr + field * X.tile_rows + num_rows + numbers, fields[field], numbers < count)
            steps = fields[ROW_FIELDS + X.spans - 1]
            total, longest = total + tl.sum(steps.to(tl.float32)), tl.maximum(longest, tl.max(steps))
        num_rows += count
    share = tl.maximum((total / X.shares).to(tl.int32) + 1, X.least_steps)
    if (num_rows <= X.at_once) & (longest.to(tl.float32) * X.at_once <= 1.1 * total):  # They fill the GPU evenly.
        share = tl.maximum(share, longest)
    # Hopper's kernel reads item 0 in its last step, whose result it discards, even if the list is empty.
    tl.store(items_ptr + tl.arange(0, 16), 0, tl.arange(0, 16) < ITEM_FIELDS)
    tl.debug_barrier()
    _list_items(scratch_ptr, is_bad_ptr, (items_ptr, spans_ptr, counts_ptr), num_rows, share, X, CONFIG.block_m)


@triton.jit
def _first_token(bounds: tl.tuple, segments: tl.tensor, X: tl.constexpr) -> tl.tensor:
    segments = tl.minimum(segments, X.segments)
    return tl.load(bounds[0] + segments) if len(bounds) else segments


@triton.jit
def _tile_row(
    bounds: tl.tuple, intervals: tl.tuple, segment: tl.tensor, within: tl.tensor, exists: tl.tensor, X: tl.constexpr
) -> tl.tuple:
    """The fields of tile row number `within` of each segment."""
    start = _first_token(bounds, segment, X) * X.pack_gqa + within * X.block_m
    end = tl.minimum(start + X.block_m, _first_token(bounds, segment + 1, X) * X.pack_gqa)
    first_key, last_key = start * 0 + X.keys, start * 0
    reaches: tl.tuple = ()
    for term in tl.static_range(len(intervals)):
        touched, covered = _keys_seen(intervals[term], start // X.pack_gqa, (end - 1) // X.pack_gqa, exists, X)
        first_key, last_key = tl.minimum(first_key, touched[0]), tl.maximum(last_key, touched[1] - 1)
        reaches = _inserted(reaches, tiles_reached(touched, covered, X.block_n))
    return (segment, start, end, first_key, last_key) + _spans(reaches)


@triton.jit
def _keys_seen(interval: tl.tuple, first: tl.tensor, last: tl.tensor, exists: tl.tensor, X: tl.constexpr) -> tl.tuple:
    """The range of keys that any of the tokens from `first` to `last` sees, and the range that they all see."""
    WIDTH: tl.constexpr = X.width
    zeros = tl.zeros((first.numel, min(WIDTH, LANES)), tl.int32)
    any_start, any_stop, all_start, all_stop = zeros + X.keys, zeros, zeros, zeros + X.keys
    for offset in range(0, WIDTH, LANES):
        tokens = tl.minimum(first[:, None] + offset + tl.arange(0, zeros.shape[1])[None, :], last[:, None])
        start = tl.maximum(tl.load(interval[0] + tokens, exists[:, None], 0), 0)
        stop = tl.load(interval[1] + tokens, exists[:, None], 0)
        seen_stop = tl.where(start < stop, stop, 0)
        any_start, any_stop = (
            tl.minimum(any_start, tl.where(start < stop, start, X.keys)),
            tl.maximum(any_stop, seen_stop),
        )
        all_start, all_stop = tl.maximum(all_start, start), tl.minimum(all_stop, seen_stop)
    return (tl.min(any_start, 1), tl.max(any_stop, 1)), (tl.max(all_start, 1), tl.min(all_stop, 1))


@triton.jit
def _inserted(reaches: tl.tuple, reach: tl.tuple) -> tl.tuple:
    """Keeps the terms' ranges of tiles in the order of their starts."""
    ordered: tl.tuple = ()
    for index in tl.static_range(len(reaches)):
        is_first = reach[0] < reaches[index][0]
        ordered = ordered + (_where(is_first, reach, reaches[index]),)
        reach = _where(is_first, reaches[index], reach)
    return ordered + (reach,)


@triton.jit
def _where(condition: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    chosen: tl.tuple = ()
    for index in tl.static_range(len(a)):
        chosen = chosen + (tl.where(condition, a[index], b[index]),)
    return chosen


@triton.jit
def _spans(reaches: tl.tuple) -> tl.tuple:
    """The ends and then the shifts of two masked spans and one full span for each term. No tile is in two of them."""
    masked: tl.tuple = ()
    full: tl.tuple = ()
    done = reaches[0][0]
    for index in tl.static_range(len(reaches)):
        start, full_start, full_stop, stop = [tl.maximum(edge, done) for edge in reaches[index]]
        masked, full, done = masked + ((start, full_start), (full_stop, stop)), full + ((full_start, full_stop),), stop
    ranges, steps = masked + full, done * 0
    ends: tl.tuple = ()
    shifts: tl.tuple = ()
    for index in tl.static_range(len(ranges)):
        shifts = shifts + (ranges[index][0] - steps,)
        steps += ranges[index][1] - ranges[index][0]
        ends = ends + (steps,)
    return ends + shifts


@triton.jit
def _list_items(
    scratch_ptr: tl.tensor,
    is_bad_ptr: tl.tensor,
    results: tl.tuple,
    num_rows: tl.tensor,
    share: tl.tensor,
    X: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Takes the blocks of tile rows from the last, as suits a causal mask, and each block's longest rows first."""
    items_ptr, spans_ptr, counts_ptr = results
    lanes = tl.arange(0, BLOCK)
    num_items, num_partials, num_merges = 0, 0, 0
    for done in range(0, num_rows, BLOCK):
        last_ptr, exists = scratch_ptr + (num_rows - 1 - done), done + lanes < num_rows
        steps = tl.load(last_ptr + (ROW_FIELDS + X.spans - 1) * X.tile_rows - lanes, exists, -1)
        order = (tl.sort(steps.to(tl.int64) * BLOCK + lanes, descending=True) & BLOCK - 1).to(tl.int32)
        row: tl.tuple = ()
        for field in tl.static_range(ROW_FIELDS + 2 * X.spans):
            row = row + (tl.load(last_ptr + field * X.tile_rows - order, exists, 0),)
        is_bad, steps = tl.load(is_bad_ptr + row[0]), row[ROW_FIELDS + X.spans - 1]
        splits = tl.where(exists, tl.minimum(tl.maximum((steps + share // 2) // share, 1), X.most_splits), 0)
        starts, is_split = tl.cumsum(splits) - splits, splits > 1
        each = steps // tl.maximum(splits, 1)
        # The split rows are the first of their block, so their items' partial results follow each other too.
        tl.store(counts_ptr + 2 + num_merges + lanes, num_items + starts, is_split)
        fields = (tl.minimum(row[0], X.sequences - 1),) + row[1:ROW_FIELDS] + (splits, is_bad)
        SLAB: tl.constexpr = 256 // BLOCK
        for first in range(0, tl.max(splits), SLAB):
            split = first + tl.arange(0, SLAB)[:, None]
            places, extra = starts[None, :] + split, steps - each * splits
            values = fields + (split, num_partials + places)
            for field in tl.static_range(ITEM_FIELDS):
                tl.store(items_ptr + (num_items + places) * ITEM_FIELDS + field, values[field], split < splits)
            begin, length = each * split + tl.minimum(split, extra), each + (split < extra).to(tl.int32)
            out_ptr = spans_ptr + (num_items + places) * (2 * X.spans)
            _store_spans(out_ptr, row[ROW_FIELDS:], begin, length, split < splits)
        num_items += tl.sum(splits)
        num_partials += tl.sum(tl.where(is_split, splits, 0))
        num_merges += tl.sum(is_split.to(tl.int32))
    tl.store(counts_ptr, num_items)
    tl.store(counts_ptr + 1, num_merges)


@triton.jit
def _store_spans(out_ptr: tl.tensor, spans: tl.tuple, begin: tl.tensor, length: tl.tensor, exists: tl.tensor) -> None:
    """Stores the part of the tile rows' spans that has `length` steps from step `begin`."""
    SPANS: tl.constexpr = len(spans) // 2
    for span in tl.static_range(SPANS):
        tl.store(out_ptr + span, tl.minimum(tl.maximum(spans[span] - begin, 0), length), exists)
        tl.store(out_ptr + SPANS + span, spans[SPANS + span] + begin, exists)
