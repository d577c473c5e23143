"""The work items of paged attention, which `work_list` lists.

The kernels take item `n` as tile row `n` of an ordinary matrix. `in_sequence` moves a tile from there to the rows of
its sequence. An item that is a split writes to the partial results, which have `WorkSpec.rows` rows for each such item
and each matrix: first the outputs, then every `row_max`, and then every `row_sum`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jbs_kernels.attention.specs import Inputs, PagedInputs
from jbs_kernels.attention.tiles import TileCoords, matrix_of, store_per_query

ITEM_FIELDS = tl.constexpr(9)


class WorkItem(NamedTuple):
    """Its number, and then its row of `PagedInputs.items`."""

    number: tl.tensor
    sequence: tl.tensor
    start: tl.tensor  # its first row. Each token has `WorkSpec.pack_gqa` rows.
    end: tl.tensor
    first_key: tl.tensor  # Its rows see no key before this one, and none after the last.
    last_key: tl.tensor
    num_splits: tl.tensor
    is_bad: tl.tensor  # whether its output is NaN, because its sequence's length, rows or pages are wrong
    split: tl.tensor
    partial: tl.tensor  # its number among the items that are splits


@triton.jit
def work_item(inputs: Inputs, row: tl.tensor, CALL: tl.constexpr) -> tl.tuple:
    """The `WorkItem` that the kernel takes as the tile row with that row, or () if the cache is not paged."""
    if CALL.paging is None:
        item: tl.tuple = ()
    else:
        item = read_item(PagedInputs(*inputs.paged).items, row // CALL.paging.work.block_m)
    return item


@triton.jit
def read_item(items_ptr: tl.tensor, number: tl.tensor) -> WorkItem:
    fields: tl.tuple = (number,)
    for field in tl.static_range(ITEM_FIELDS):
        fields = fields + (tl.load(items_ptr + number * ITEM_FIELDS + field),)
    return WorkItem(*fields)


@triton.jit
def packed_rows(rows: tl.tensor, item: WorkItem, CALL: tl.constexpr) -> tl.tensor:
    """Where rows of the kernel's matrix really lie."""
    return rows + (item.start - item.number * CALL.paging.work.block_m)


@triton.jit
def in_sequence(coords: TileCoords, item: tl.tuple, CALL: tl.constexpr) -> TileCoords:
    """The same tile, with each row's own token and head. A row past the item's end gets a token out of bounds."""
    if CALL.paging is not None:
        PACK: tl.constexpr = CALL.paging.work.pack_gqa
        rows, batch_head = packed_rows(coords.rows, item, CALL), coords.batch_head * PACK
        tokens = tl.where(rows < item.end, rows // PACK, CALL.q.length)
        batch_heads = batch_head + rows % PACK if PACK > 1 else batch_head
        coords = TileCoords(
            batch_head, batch_heads, coords.q_start, coords.kv_start, tokens, coords.columns, coords.distances
        )
    return coords


@triton.jit
def value_scale(inputs: Inputs, coords: TileCoords, CALL: tl.constexpr) -> tl.tensor:
    """The scale of the pool of values, for each row."""
    MAP: tl.constexpr = CALL.paging.value_scale
    return (
        1.0 if MAP is None else tl.load(matrix_of(PagedInputs(*inputs.paged).value_scale, MAP, coords.batch_heads, 1))
    )


@triton.jit
def partial_rows(matrix: tl.tensor, rows: tl.tensor, item: WorkItem, CALL: tl.constexpr) -> tl.tuple:
    """Where a split's rows lie in the partial results, and which of them exist."""
    within = rows - item.number * CALL.paging.work.block_m
    first = (item.partial * CALL.schedule.matrices + matrix) * CALL.paging.work.rows
    return first + within, within < item.end - item.start


@triton.jit
def partial_statistics(partials_ptr: tl.tensor, CALL: tl.constexpr) -> tl.tuple:
    """Points to the splits' `row_max` and `row_sum`."""
    ROWS: tl.constexpr = CALL.paging.work.split_items * CALL.schedule.matrices * CALL.paging.work.rows
    return partials_ptr + ROWS * CALL.v.head_dim, partials_ptr + ROWS * (CALL.v.head_dim + 1)


@triton.jit
def store_partial(
    partials_ptr: tl.tensor, tile: TileCoords, dims: tl.tensor, item: WorkItem, out: tl.tensor, CALL: tl.constexpr
) -> None:
    """Stores a chunk of a split's output. `tile` has not been moved by `in_sequence`."""
    rows, exists = partial_rows(tile.batch_head, tile.rows, item, CALL)
    tl.store(partials_ptr + rows * CALL.v.head_dim + dims, out, exists & (dims < CALL.v.head_dim))


@triton.jit
def store_statistics(
    results: tl.tuple, tile: TileCoords, item: WorkItem, row_max: tl.tensor, row_sum: tl.tensor, CALL: tl.constexpr
) -> None:
    """Stores the log-sum-exp or, for a split, its two parts. `results` points to (out, lse, partial results)."""
    if is_split(item, CALL):
        rows, exists = partial_rows(tile.batch_head, tile.rows, item, CALL)
        maxes_ptr, sums_ptr = partial_statistics(results[2], CALL)
        tl.store(maxes_ptr + rows, row_max, exists)
        tl.store(sums_ptr + rows, row_sum, exists)
    else:
        coords = in_sequence(tile, item, CALL)
        store_per_query(results[1], coords.batch_heads, coords.rows, row_max + tl.log(row_sum), CALL)


@triton.jit
def is_split(item: WorkItem, CALL: tl.constexpr) -> tl.tensor:
    return (item.num_splits > 1) & (CALL.paging.work.split_items > 0)
