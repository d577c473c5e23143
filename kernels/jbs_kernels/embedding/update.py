"""The embedding backward pass: a deterministic segment sum by row, optionally fused with an optimiser step.

The gradient's entries are sorted by key, and the entries that share a key form a segment. A reduction tree spreads a
long segment over many programs. Each aligned chunk of `SPEC.chunk` entries that lies within one segment has a partial
sum, each aligned chunk of those sums has one on the next level, and so on. The program that owns a segment then adds
fewer than two chunks' worth of items on each level.

A batch-table is one table in one element of the batch. These tuples are indexed by position:

- `entries` has the arrays of `SortedEntries`: (0 keys, 1 values, 2 sources, 3 scales), where the scales are optional.
- `segments` is (0 each segment's first entry, 1 each batch-table's first segment, 2 each batch-table's first work
  index). Each array ends with one more element, which marks the end of the last range.
- `meta` is a table's `specs.Metadata`: (0 global index of its first row, 1 tile shape, 2 slot, 3 height, 4 width).
- `targets` is (0 the arrays to write, 1 their Adagrad states), where the states are optional.
"""

import triton
import triton.language as tl

from jbs_kernels.common.random_bits import rounded_stochastically
from jbs_kernels.embedding.tables import METADATA_FIELDS, as_multiple_of, last_at_most, load_metadata, select_pointer


@triton.jit
def partial_sums_kernel(
    entries: tl.tuple,
    meta_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    SPEC: tl.constexpr,
    CONFIG: tl.constexpr,
    SPAN: tl.constexpr,
    LEVEL_START: tl.constexpr,
) -> None:
    """Computes `CONFIG.block_m` partial sums of one level of the tree, each of which covers `SPAN` entries.

    The level begins at row `LEVEL_START` of the partial sums. The first level adds entries, and each later one adds the
    partial sums of the level below. A chunk that crosses a segment boundary is skipped.
    """
    UNROLL: tl.constexpr = CONFIG.unroll
    chunks = tl.program_id(0) * CONFIG.block_m + tl.arange(0, CONFIG.block_m)[:, None]
    exists = chunks < SPEC.entries // SPAN
    key = tl.load(entries[0] + chunks * SPAN, mask=exists, other=0)
    in_one_segment = exists & (key == tl.load(entries[0] + chunks * SPAN + (SPAN - 1), mask=exists, other=0))
    in_one_segment &= key < SPEC.batch_tables // SPEC.tables * SPEC.rows
    table = last_at_most(meta_ptr, key % SPEC.rows, SPEC.tables, METADATA_FIELDS)
    width = as_multiple_of(tl.where(in_one_segment, load_metadata(meta_ptr, table)[4], 0), SPEC.vector)
    for first_column in range(0, tl.max(width), CONFIG.block_d):
        columns = first_column + tl.arange(0, CONFIG.block_d)[None, :]
        acc = tl.zeros((CONFIG.block_m, CONFIG.block_d), tl.float32)
        for first in range(0, SPEC.chunk, UNROLL):
            for step in tl.static_range(UNROLL):
                positions = chunks * SPEC.chunk + first + step
                if LEVEL_START == 0:
                    acc += _load_entry(entries, positions, in_one_segment, columns, width, SPEC)
                else:
                    children = positions + (LEVEL_START - SPEC.entries // (SPAN // SPEC.chunk))
                    acc += _load_partial(partials_ptr, children, in_one_segment, columns, width, SPEC)
        tl.store(partials_ptr + (LEVEL_START + chunks).to(tl.int64) * SPEC.pitch + columns, acc, mask=columns < width)


@triton.jit
def row_sums_kernel(
    entries: tl.tuple,
    partials_ptr: tl.tensor,
    segments: tl.tuple,
    meta_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    targets: tl.tuple,
    SPEC: tl.constexpr,
    CONFIG: tl.constexpr,
    ACTION: tl.constexpr,
) -> None:
    """Sums each segment into a row's gradient, and stores it or applies an optimiser step with it.

    Programs take work items in a grid-stride loop, and a work item is a tile of segments of one batch-table. `ACTION`
    is "dense" or "sparse" to store a gradient of that form, or "sgd" or "adagrad" to update the tables in place. The
    rates are `[batch, 3]`: the learning rate, epsilon, and the seed for stochastic rounding.
    """
    for work_index in range(tl.program_id(0), tl.load(segments[2] + SPEC.batch_tables), tl.num_programs(0)):
        batch_table = last_at_most(segments[2], tl.program_id(0) * 0 + work_index, SPEC.batch_tables, 1)
        meta = load_metadata(meta_ptr, batch_table % SPEC.tables)
        tile = work_index - tl.load(segments[2] + batch_table)
        for shape_index in tl.static_range(len(SPEC.tile_shapes)):
            if meta[1] == shape_index:
                inputs = (entries, partials_ptr, segments)
                _sum_and_store(
                    inputs,
                    rates_ptr,
                    targets,
                    batch_table,
                    tile,
                    meta,
                    SPEC,
                    SPEC.tile_shapes[shape_index],
                    CONFIG.unroll,
                    ACTION,
                )


@triton.jit
def _sum_and_store(
    inputs: tl.tuple,
    rates_ptr: tl.tensor,
    targets: tl.tuple,
    batch_table: tl.tensor,
    tile: tl.tensor,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
    ACTION: tl.constexpr,
) -> None:
    """Sums one tile of `block_m` segments, `block_d` columns at a time, and applies `ACTION` as the epilogue."""
    entries, partials_ptr, segments = inputs
    batch = batch_table // SPEC.tables
    width = as_multiple_of(meta[4], TILE.vector)
    segment = tl.load(segments[1] + batch_table) + tile * TILE.block_m + tl.arange(0, TILE.block_m)[:, None]
    exists = segment < tl.load(segments[1] + batch_table + 1)
    start = tl.load(segments[0] + segment, mask=exists, other=0)
    end = tl.load(segments[0] + segment + 1, mask=exists, other=0)
    if ACTION == "sparse":
        row = batch * SPEC.capacity + segment - tl.load(segments[1] + batch * SPEC.tables)
        row_ptr = targets[0][0] + row.to(tl.int64) * SPEC.width
    else:
        local_row = tl.load(entries[0] + start, mask=exists, other=0) - batch * SPEC.rows - meta[0]
        row = local_row + batch * meta[3]
        row_ptr = select_pointer(targets[0], meta[2]) + row.to(tl.int64) * width
    tile_columns = tl.arange(0, TILE.block_d)[None, :]

    if ACTION == "sgd" or ACTION == "adagrad":
        rate = tl.load(rates_ptr + 3 * batch) + tl.zeros((TILE.block_m, 1), tl.float32)
    if ACTION == "adagrad":
        eps = tl.load(rates_ptr + 3 * batch + 1)
        state_ptr = select_pointer(targets[1], meta[2]) + row
        state = tl.load(state_ptr, mask=exists, other=0.0)
        if TILE.spans_tiles:  # The step needs the whole row, so a wide one is summed twice.
            squares = tl.zeros((TILE.block_m, TILE.block_d), tl.float32)
            for first_column in range(0, width, TILE.block_d):
                gradient = _segment_sum(
                    entries, partials_ptr, start, end, first_column + tile_columns, width, SPEC, UNROLL
                )
                squares += gradient * gradient
            rate = _adagrad_rate(rate, eps, state, squares, width, state_ptr, exists)

    for first_column in range(0, width if TILE.spans_tiles else 1, TILE.block_d):
        columns = first_column + tile_columns
        mask = exists & (columns < width)
        if ACTION == "sgd" or ACTION == "adagrad":
            old = tl.load(row_ptr + columns, mask=mask, other=0.0)
        acc = _segment_sum(entries, partials_ptr, start, end, columns, width, SPEC, UNROLL)
        if ACTION == "adagrad" and not TILE.spans_tiles:
            rate = _adagrad_rate(rate, eps, state, acc * acc, width, state_ptr, exists)
        if ACTION == "sgd" or ACTION == "adagrad":
            acc = old.to(tl.float32) - rate * acc
            if old.dtype != tl.float32:
                acc = rounded_stochastically(acc, old.dtype, tl.load(rates_ptr + 3 * batch + 2), local_row, columns)
        tl.store(row_ptr + columns, acc, mask=mask)


@triton.jit
def _adagrad_rate(
    rate: tl.tensor,
    eps: tl.tensor,
    state: tl.tensor,
    squares: tl.tensor,
    width: tl.tensor,
    state_ptr: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    """Updates the row-wise Adagrad state in memory, and returns each row's effective learning rate."""
    state += tl.sum(squares, 1, keep_dims=True) / width.to(tl.float32)
    tl.debug_barrier()  # Several threads read a row's state, and one of them writes it.
    tl.store(state_ptr, state, mask=exists)
    divisor = tl.sqrt_rn(state) + eps
    return tl.where(divisor == 0, 0.0, rate / divisor)


@triton.jit
def _segment_sum(
    entries: tl.tuple,
    partials_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    SPEC: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Returns `[block_m, block_d]`: some columns of the sum of each segment's entries, from `start` to `end`.

    On each level of the tree it adds the items outside whole chunks, and leaves the whole chunks to the next level.
    """
    acc = tl.zeros((start.shape[0], columns.shape[1]), tl.float32)
    max_length = tl.max(end - start)
    remainder, next_start, next_end = _split_range(start, end, SPEC)
    for first in range(0, max_length if max_length < SPEC.chunk else tl.max(remainder[3]), UNROLL):
        for step in tl.static_range(UNROLL):
            acc += _load_entry(
                entries, _remainder_position(remainder, first + step), first + step < remainder[3], columns, width, SPEC
            )
    level_start = max_length * 0
    level_size = level_start + SPEC.entries // SPEC.chunk
    while max_length >= SPEC.chunk:
        remainder, next_start, next_end = _split_range(next_start, next_end, SPEC)
        for first in range(0, tl.max(remainder[3]), UNROLL):
            for step in tl.static_range(UNROLL):
                positions = level_start + _remainder_position(remainder, first + step)
                acc += _load_partial(partials_ptr, positions, first + step < remainder[3], columns, width, SPEC)
        level_start += level_size
        level_size //= SPEC.chunk
        max_length //= SPEC.chunk
    return acc


@triton.jit
def _split_range(start: tl.tensor, end: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Splits a range into its whole aligned chunks and a remainder, which lies before and after them.

    Returns the remainder, then the start and end of the chunks on the next level. The remainder is (0 the range's
    start, 1 where the chunks begin, 2 the number of items in the chunks, 3 the number of items outside them).
    """
    next_start = (start + (SPEC.chunk - 1)) // SPEC.chunk
    chunks = tl.maximum(end // SPEC.chunk - next_start, 0)
    return (
        (start, next_start * SPEC.chunk, chunks * SPEC.chunk, end - start - chunks * SPEC.chunk),
        next_start,
        next_start + chunks,
    )


@triton.jit
def _remainder_position(remainder: tl.tuple, index: tl.tensor) -> tl.tensor:
    """The position of item `index` of a remainder from `_split_range`, skipping over the whole chunks."""
    position = remainder[0] + index
    return tl.where(position < remainder[1], position, position + remainder[2])


@triton.jit
def _load_entry(
    entries: tl.tuple, positions: tl.tensor, mask: tl.tensor, columns: tl.tensor, width: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Loads some columns of the entries' scaled values. A value of 0 stays 0, even if its scale is NaN."""
    source = tl.load(entries[2] + positions, mask=mask, other=0).to(tl.int64)
    values = tl.load(entries[1] + source * SPEC.unit + columns, mask=mask & (columns < width), other=0.0).to(tl.float32)
    if len(entries) == 4:
        values = tl.where(values != 0, values * tl.load(entries[3] + positions, mask=mask, other=0.0), 0.0)
    return values


@triton.jit
def _load_partial(
    partials_ptr: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    return tl.load(
        partials_ptr + positions.to(tl.int64) * SPEC.pitch + columns, mask=mask & (columns < width), other=0.0
    )
