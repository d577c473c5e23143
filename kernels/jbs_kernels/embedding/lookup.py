"""Pooled lookups in table-batched embeddings (TBE). `requests.py` describes the tuples that the functions pass."""

import triton
import triton.language as tl

from jbs_kernels.common.access import batch_index
from jbs_kernels.common.pieces import add_partials, cut
from jbs_kernels.embedding.requests import (
    bag_range,
    load_entries,
    load_weight,
    next_piece,
    piece_owners,
    result_offsets,
    tile_spans,
    work_item,
)
from jbs_kernels.embedding.tables import (
    as_multiple_of,
    select_pointer,
)
from jbs_kernels.quantize.mx4 import UNPACK_FACTOR, as_words, load_group, stack_columns, unpack_group

SORT_WINDOW = tl.constexpr(32)  # A warp finds the minimum of this many values in one instruction.
_CONSUMED = tl.constexpr(2**32 - 1)  # The sort key of an index that is invalid or has already been added.


@triton.jit
def lookup_kernel(
    tables: tl.tuple,
    request: tl.tuple,
    meta_ptr: tl.tensor,
    partials: tl.tuple,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes one tile of the pooled result, with `CONFIG.unroll` row loads in flight for each bag."""
    batch, work_index, meta = work_item(meta_ptr, SPEC)
    table_ptr = select_pointer(tables, meta[2])
    for shape_index in tl.static_range(len(SPEC.tile_shapes)):
        if meta[1] == shape_index:
            _pool_bags(
                table_ptr,
                request,
                partials,
                out_ptr,
                batch,
                work_index,
                meta,
                SPEC,
                SPEC.tile_shapes[shape_index],
                CONFIG.unroll,
            )


@triton.jit
def lookup_pieces_kernel(
    tables: tl.tuple,
    request: tl.tuple,
    meta_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    SPEC: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Pools the pieces of long bags."""
    owners = piece_owners(request, SPEC)
    for _ in range(tl.sum((owners >= 0).to(tl.int32))):
        owners, piece, batch, work, meta = next_piece(owners, request, meta_ptr, SPEC)
        table_ptr = select_pointer(tables, meta[2])
        for shape_index in tl.static_range(len(SPEC.tile_shapes)):
            if meta[1] == shape_index:
                _pool_piece(
                    table_ptr,
                    request,
                    (sums_ptr, counts_ptr),
                    batch,
                    piece,
                    work,
                    meta,
                    SPEC,
                    SPEC.tile_shapes[shape_index],
                    CONFIG.unroll,
                )


@triton.jit
def _pool_bags(
    table_ptr: tl.tensor,
    request: tl.tuple,
    partials: tl.tuple,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    work_index: tl.tensor,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Pools and stores one `[block_m, block_d]` tile, which has a row for each bag."""
    # How many partial sums to load at once. They are float32, and must take no more registers than the rows do.
    IS_WIDE: tl.constexpr = table_ptr.dtype.element_ty == tl.float32
    DEPTH: tl.constexpr = UNROLL if IS_WIDE else 1 if SPEC.group_size else (UNROLL + 1) // 2
    width = as_multiple_of(meta[4], TILE.vector)
    first_column = work_index * 0
    if TILE.spans_tiles:
        column_tiles = tl.cdiv(width, TILE.block_d)
        first_column = work_index % column_tiles * TILE.block_d
        work_index = work_index // column_tiles
    bags = work_index * TILE.block_m + tl.arange(0, TILE.block_m)[:, None]
    columns = first_column + tl.arange(0, TILE.block_d)[None, :]
    acc, count, longest = _pool(table_ptr, request, batch, (work_index,), first_column, meta, SPEC, TILE, UNROLL)
    if len(partials) > 0:
        if longest > SPEC.piece:
            start, end = bag_range(request, batch, bags, meta, SPEC)
            pieces, first = cut(start, end, SPEC.piece)[1:], batch.to(tl.int64) * SPEC.pieces
            sums_ptr, counts_ptr = partials[0] + first * SPEC.pitch + columns, partials[1] + first
            if SPEC.sorts_indices:
                acc = _add_bag_by_bag(acc, sums_ptr, columns < width, pieces, SPEC.pitch)
                if SPEC.is_mean:
                    count = _add_bag_by_bag(count, counts_ptr, bags >= 0, pieces, 1)
            else:
                acc = add_partials(acc, sums_ptr, columns < width, pieces, 0, SPEC.pitch, 1, DEPTH)
                if SPEC.is_mean:
                    count = add_partials(count, counts_ptr, bags < meta[6], pieces, 0, 1, 1, DEPTH)
    if SPEC.is_mean:
        acc = tl.div_rn(acc, tl.maximum(count, 1).to(tl.float32))
    if SPEC.group_size:
        acc *= UNPACK_FACTOR
    offsets = result_offsets(batch, bags, meta, SPEC) + columns
    tl.store(out_ptr + offsets, acc, mask=(bags < meta[6]) & (columns < width))


@triton.jit
def _add_bag_by_bag(
    acc: tl.tensor, partials_ptr: tl.tensor, mask: tl.tensor, pieces: tl.tuple, PITCH: tl.constexpr
) -> tl.tensor:
    """`add_partials` for a tall tile with no registers to spare. All its rows share the pieces of one bag at a time."""
    ROWS: tl.constexpr = acc.shape[0]
    rows, firsts = tl.arange(0, ROWS)[:, None], tl.where(pieces[0] < pieces[1], pieces[0], -1)
    for _ in range(tl.sum((firsts >= 0).to(tl.int32))):
        first = tl.max(firsts)
        is_due = firsts == first
        own = first + 0 * rows, tl.max(tl.where(is_due, pieces[1], 0)) + 0 * rows
        sums = add_partials(tl.zeros_like(acc), partials_ptr, mask, own, rows, PITCH, ROWS, 1)
        acc += tl.where(is_due, tl.sum(sums, 0, keep_dims=True), 0)
        firsts = tl.where(is_due, -1, firsts)
    return acc


@triton.jit
def _pool_piece(
    table_ptr: tl.tensor,
    request: tl.tuple,
    partials: tl.tuple,
    batch: tl.tensor,
    piece: tl.tensor,
    work: tl.tuple,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Pools and stores all the columns of one piece."""
    for tile in range(tl.cdiv(meta[4], TILE.block_d)):
        acc, count, _ = _pool(table_ptr, request, batch, work, tile * TILE.block_d, meta, SPEC, TILE, UNROLL)
        columns = tile * TILE.block_d + tl.arange(0, TILE.block_d)
        tl.store(partials[0] + piece.to(tl.int64) * SPEC.pitch + columns, tl.sum(acc, 0), mask=columns < meta[4])
        if SPEC.is_mean:
            tl.store(partials[1] + piece, tl.sum(count))


@triton.jit
def _pool(
    table_ptr: tl.tensor,
    request: tl.tuple,
    batch: tl.tensor,
    work: tl.tuple,
    first_column: tl.tensor,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """The `[block_m, block_d]` sums of a tile's spans, their counts of valid indices, and the longest bag's length."""
    if SPEC.group_size:
        acc, count, longest = _pool_mx4(table_ptr, request, batch, work, first_column, meta, SPEC, TILE, UNROLL)
    else:
        width, columns = as_multiple_of(meta[4], TILE.vector), first_column + tl.arange(0, TILE.block_d)[None, :]
        table_ptr += batch_index(batch, SPEC.table_map).to(tl.int64) * meta[3] * width
        spans, max_length, longest = tile_spans(
            request, batch, work, tl.arange(0, TILE.block_m)[:, None], meta, SPEC, TILE
        )
        state = tl.zeros((TILE.block_m, TILE.block_d), tl.float32), tl.zeros((TILE.block_m, 1), tl.int32)
        if SPEC.sorts_indices:
            state = _pool_sorted(state, table_ptr, columns, width, spans, max_length, meta[3], UNROLL)
        else:
            for first in range(0, max_length, UNROLL):
                entries = load_entries(spans, first, meta[3], UNROLL)
                for step in tl.static_range(UNROLL):
                    state = _accumulate(state, table_ptr, columns, width, entries[step])
        acc, count = state
    return acc, count, longest


@triton.jit
def _pool_sorted(
    state: tl.tuple,
    table_ptr: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    spans: tl.tuple,
    max_length: tl.tensor,
    height: tl.tensor,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """Accumulates each window of `SORT_WINDOW` indices in increasing order of row, by selection sort.

    Bags that run at the same time then move through their table together, so a row that two of them share is still in
    the L2 cache. A sort key is the row, with the index's position in the window in its low five bits.
    """
    lanes = tl.arange(0, SORT_WINDOW)[None, :]
    for first in range(0, max_length, SORT_WINDOW):
        rows = tl.load(spans[0] + first + lanes, mask=first + lanes < spans[1], other=-1).to(tl.uint32)
        pending = tl.where(rows < height.to(tl.uint32), rows * SORT_WINDOW + lanes.to(tl.uint32), _CONSUMED)
        for _ in range(0, tl.minimum(max_length - first, SORT_WINDOW), UNROLL):
            for _step in tl.static_range(UNROLL):
                lowest = tl.min(pending, 1, keep_dims=True)
                pending = tl.where(pending == lowest, _CONSUMED, pending)
                weight = load_weight(spans, first + (lowest % SORT_WINDOW).to(tl.int32), lowest != _CONSUMED)
                entry = (lowest // SORT_WINDOW).to(tl.int64), lowest != _CONSUMED, weight
                state = _accumulate(state, table_ptr, columns, width, entry)
    return state


@triton.jit
def _accumulate(
    state: tl.tuple, table_ptr: tl.tensor, columns: tl.tensor, width: tl.tensor, entry: tl.tuple
) -> tl.tuple:
    """Adds one entry to `state`, which is (0 the `[block_m, block_d]` sums, 1 the counts of valid indices)."""
    row, is_valid, weight = entry
    values = tl.load(table_ptr + row * width + columns, mask=is_valid & (columns < width), other=0.0)
    return state[0] + weight * values.to(tl.float32), state[1] + is_valid.to(tl.int32)


@triton.jit
def _pool_mx4(
    table_ptr: tl.tensor,
    request: tl.tuple,
    batch: tl.tensor,
    work: tl.tuple,
    first_column: tl.tensor,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """`_pool` for an MX4 table, which it dequantises as it goes. The sums still lack `UNPACK_FACTOR`.

    Each thread owns one MX4 group of one bag, so it computes a row's address and scale only once for that group.
    """
    GROUP: tl.constexpr = SPEC.group_size
    GROUPS_PER_BAG: tl.constexpr = TILE.block_d // GROUP
    lanes = tl.arange(0, TILE.block_m * GROUPS_PER_BAG)
    pitch = tl.cdiv(meta[4], GROUP) * (GROUP // 2 + 1)
    group_offset = (first_column // GROUP + lanes % GROUPS_PER_BAG) * (GROUP // 2 + 1)
    size = meta[3].to(tl.int64) * pitch
    source = as_words(table_ptr, size * SPEC.table_batch_count, SPEC.has_tail)
    base = batch_index(batch, SPEC.table_map) * size + group_offset
    height = tl.where(group_offset < pitch, meta[3], 0)

    spans, max_length, longest = tile_spans(request, batch, work, lanes // GROUPS_PER_BAG, meta, SPEC, TILE)
    count = lanes * 0
    accs: tl.tuple = ()
    for _ in tl.static_range(GROUP):
        accs = accs + (tl.zeros(lanes.shape, tl.float32),)
    for first in range(0, max_length, UNROLL):
        entries = load_entries(spans, first, height, UNROLL)
        groups: tl.tuple = ()
        for step in tl.static_range(UNROLL):
            row, is_valid = entries[step][0], entries[step][1]
            groups = groups + (load_group(source, base + row * pitch, is_valid, GROUP, SPEC.has_tail),)
            count += is_valid.to(tl.int32)
        for step in tl.static_range(UNROLL):
            values, scale = unpack_group(groups[step])
            scale *= entries[step][2]
            new_accs: tl.tuple = ()
            for element in tl.static_range(GROUP):
                new_accs = new_accs + (accs[element] + values[element] * scale,)
            accs = new_accs
    count = tl.max(count.reshape(TILE.block_m, GROUPS_PER_BAG), 1, keep_dims=True)
    return stack_columns(accs).reshape(TILE.block_m, TILE.block_d), count, longest
