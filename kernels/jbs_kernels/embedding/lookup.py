"""Pooled lookups in table-batched embeddings (TBE), and the gradient of their per-sample weights.

Each program handles `TILE.block_m` bags of one feature. Long bags are cut into pieces, as `common/pieces.py` describes.
Those take a launch of their own, in which the rows of a tile share one piece.

These tuples are indexed by position:

- `request` is (0 indices, 1 offsets, 2 weights), where the weights are optional. The offsets never decrease and lie
  within the indices. The indices themselves may hold any value.
- `meta` is the feature's `specs.Metadata`: (0 first work index, 1 tile shape, 2 table slot, 3 height, 4 width, 5 first
  bag, 6 number of bags, 7 output start, 8 output stride).
- `work` is (0 the first bag within its feature), or for a piece, (0 its bag, 1 its first position, 2 its end).
- `partials` is (0 the sum, 1 the count of valid indices) of each piece, or empty if no bag can be long.
- `spans` locates each bag in the request: (0 pointer to its indices, 1 length, 2 start, 3 pointer to its weights),
  where the last is present only if there are weights.
- An `entry` is one index of each bag: (0 row, 1 whether the table has that row, 2 weight).
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import batch_index, clamp
from jbs_kernels.common.pieces import add_partials, cut, piece_range
from jbs_kernels.embedding.tables import (
    METADATA_FIELDS,
    as_multiple_of,
    feature_metadata,
    last_at_most,
    load_metadata,
    select_pointer,
)
from jbs_kernels.quantize.mx4 import UNPACK_FACTOR, as_words, load_group, stack_columns, unpack_group

SORT_WINDOW = tl.constexpr(32)  # A warp finds the minimum of this many values in one instruction.
PIECES_PER_PROGRAM = tl.constexpr(32)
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
    batch, work_index, meta = _work_item(meta_ptr, SPEC)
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
    owners = _owners(request, SPEC)
    for _ in range(tl.sum((owners >= 0).to(tl.int32))):
        owners, piece, batch, work, meta = _next_piece(owners, request, meta_ptr, SPEC)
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
def weight_gradient_kernel(
    tables: tl.tuple,
    request: tl.tuple,
    meta_ptr: tl.tensor,
    cotangent_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    PIECES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """For each index in a tile of bags, computes the dot product of its row with its bag's cotangent.

    With `PIECES`, it takes the pieces of long bags instead. The output must begin as zeros, because nothing is stored
    for an invalid index.
    """
    if PIECES:
        owners = _owners(request, SPEC)
        for _ in range(tl.sum((owners >= 0).to(tl.int32))):
            owners, _piece, batch, work, meta = _next_piece(owners, request, meta_ptr, SPEC)
            _weight_gradients(tables, request, cotangent_ptr, out_ptr, batch, work, meta, SPEC, CONFIG.unroll)
    else:
        batch, work_index, meta = _work_item(meta_ptr, SPEC)
        _weight_gradients(tables, request, cotangent_ptr, out_ptr, batch, (work_index,), meta, SPEC, CONFIG.unroll)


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
            start, end = _bag_range(request, batch, bags, meta, SPEC)
            pieces, first = cut(start, end, SPEC.piece)[1:], batch.to(tl.int64) * SPEC.pieces
            sums_ptr = partials[0] + first * SPEC.pitch + columns
            acc = add_partials(acc, sums_ptr, columns < width, pieces, 0, SPEC.pitch, 1, UNROLL)
            if SPEC.is_mean:
                count = add_partials(count, partials[1] + first, bags < meta[6], pieces, 0, 1, 1, UNROLL)
    if SPEC.is_mean:
        acc = tl.div_rn(acc, tl.maximum(count, 1).to(tl.float32))
    if SPEC.group_size:
        acc *= UNPACK_FACTOR
    offsets = _result_offsets(batch, bags, meta, SPEC) + columns
    tl.store(out_ptr + offsets, acc, mask=(bags < meta[6]) & (columns < width))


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
        spans, max_length, longest = _spans(request, batch, work, tl.arange(0, TILE.block_m)[:, None], meta, SPEC, TILE)
        state = tl.zeros((TILE.block_m, TILE.block_d), tl.float32), tl.zeros((TILE.block_m, 1), tl.int32)
        if SPEC.sorts_indices:
            state = _pool_sorted(state, table_ptr, columns, width, spans, max_length, meta[3], UNROLL)
        else:
            for first in range(0, max_length, UNROLL):
                entries = _load_entries(spans, first, meta[3], UNROLL)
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
                weight = _load_weight(spans, first + (lowest % SORT_WINDOW).to(tl.int32), lowest != _CONSUMED)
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

    spans, max_length, longest = _spans(request, batch, work, lanes // GROUPS_PER_BAG, meta, SPEC, TILE)
    count = lanes * 0
    accs: tl.tuple = ()
    for _ in tl.static_range(GROUP):
        accs = accs + (tl.zeros(lanes.shape, tl.float32),)
    for first in range(0, max_length, UNROLL):
        entries = _load_entries(spans, first, height, UNROLL)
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


@triton.jit
def _weight_gradients(
    tables: tl.tuple,
    request: tl.tuple,
    cotangent_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    work: tl.tuple,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    table_ptr = select_pointer(tables, meta[2])
    for shape_index in tl.static_range(len(SPEC.tile_shapes)):
        if meta[1] == shape_index:
            _weight_gradient_tile(
                table_ptr,
                request,
                cotangent_ptr,
                out_ptr,
                batch,
                work,
                meta,
                SPEC,
                SPEC.tile_shapes[shape_index],
                UNROLL,
            )


@triton.jit
def _weight_gradient_tile(
    table_ptr: tl.tensor,
    request: tl.tuple,
    cotangent_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    work: tl.tuple,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Computes and stores the weight gradients of `block_m` spans, `UNROLL` indices of each at a time."""
    width, rows = as_multiple_of(meta[4], TILE.vector), tl.arange(0, TILE.block_m)[:, None]
    bags = work[0] * TILE.block_m + rows if len(work) == 1 else work[0] + 0 * rows
    table_ptr += batch_index(batch, SPEC.table_map).to(tl.int64) * meta[3] * width
    cotangent_ptr += _result_offsets(batch_index(batch, SPEC.cotangent_map), bags, meta, SPEC)
    spans, max_length, _longest = _spans(request, batch, work, rows, meta, SPEC, TILE)
    out_ptr += batch.to(tl.int64) * SPEC.indices + spans[2]
    for first in range(0, max_length, UNROLL):
        entries = _load_entries(spans, first, meta[3], UNROLL)
        accs: tl.tuple = ()
        for _ in tl.static_range(UNROLL):
            accs = accs + (tl.zeros((TILE.block_m, TILE.block_d), tl.float32),)
        for first_column in range(0, width, TILE.block_d):
            columns = first_column + tl.arange(0, TILE.block_d)[None, :]
            cotangent = tl.load(cotangent_ptr + columns, mask=(bags < meta[6]) & (columns < width), other=0.0)
            new_accs: tl.tuple = ()
            for step in tl.static_range(UNROLL):
                mask = entries[step][1] & (columns < width)
                values = tl.load(table_ptr + entries[step][0] * width + columns, mask=mask, other=0.0)
                new_accs = new_accs + (accs[step] + values.to(tl.float32) * cotangent.to(tl.float32),)
            accs = new_accs
        for step in tl.static_range(UNROLL):
            tl.store(out_ptr + first + step, tl.sum(accs[step], 1, keep_dims=True), mask=entries[step][1])


@triton.jit
def _work_item(meta_ptr: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Returns this program's batch index, its work index within its feature, and that feature's metadata."""
    work_index = tl.program_id(0) % SPEC.work_items
    meta = feature_metadata(meta_ptr, work_index, SPEC)
    return tl.program_id(0) // SPEC.work_items, work_index - meta[0], meta


@triton.jit
def _owners(request: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """The long bag in which each of this program's pieces begins, or -1. Most pieces have none, so it takes many."""
    pieces = tl.program_id(0) + tl.arange(0, PIECES_PER_PROGRAM) * tl.num_programs(0)
    batch = tl.minimum(pieces // SPEC.pieces, SPEC.batch_count - 1)
    offsets_ptr = request[1] + batch_index(batch, SPEC.offset_map).to(tl.int64) * (SPEC.bags + 1)
    is_real = pieces < SPEC.batch_count * SPEC.pieces
    bags = last_at_most(offsets_ptr, tl.where(is_real, pieces % SPEC.pieces * SPEC.piece, 0), SPEC.bags, 1)
    return tl.where(is_real & (tl.load(offsets_ptr + bags + 1) - tl.load(offsets_ptr + bags) > SPEC.piece), bags, -1)


@triton.jit
def _next_piece(owners: tl.tensor, request: tl.tuple, meta_ptr: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Takes one piece out of `owners`. Returns those left, and its number, batch index, `work` and `meta`."""
    turns = tl.arange(0, PIECES_PER_PROGRAM)
    bag = tl.max(owners)
    turn = tl.max(tl.where(owners == bag, turns, 0))
    piece = tl.program_id(0) + turn * tl.num_programs(0)
    batch = piece // SPEC.pieces
    meta = load_metadata(meta_ptr, last_at_most(meta_ptr + 5, bag, SPEC.features, METADATA_FIELDS))
    own = clamp(bag - meta[5], meta[6] - 1)
    start, end = _bag_range(request, batch, own, meta, SPEC)
    # A feature with no columns has no metadata, and its pieces are left empty.
    first, last = piece_range(piece % SPEC.pieces, start, tl.where(own == bag - meta[5], end, start), SPEC.piece)
    return tl.where(turns == turn, -1, owners), piece, batch, (own, first, last), meta


@triton.jit
def _bag_range(request: tl.tuple, batch: tl.tensor, bags: tl.tensor, meta: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The positions at which some bags of a feature begin and end."""
    offsets_ptr = request[1] + batch_index(batch, SPEC.offset_map).to(tl.int64) * (SPEC.bags + 1) + meta[5] + bags
    return tl.load(offsets_ptr, mask=bags < meta[6], other=0), tl.load(offsets_ptr + 1, mask=bags < meta[6], other=0)


@triton.jit
def _spans(
    request: tl.tuple,
    batch: tl.tensor,
    work: tl.tuple,
    rows: tl.tensor,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The `spans` of some rows of a tile, a bound on their lengths, and the length of the longest bag.

    A row has the head of a bag, or its share of a piece.
    """
    if len(work) == 1:
        start, end = _bag_range(request, batch, work[0] * TILE.block_m + rows, meta, SPEC)
        longest = tl.max(end - start)
        length, max_length = end - start, longest
        if SPEC.pieces > 0:
            length, max_length = cut(start, end, SPEC.piece)[0] - start, tl.minimum(longest, SPEC.piece)
    else:
        longest = work[2] - work[1]
        max_length = tl.cdiv(longest, TILE.block_m)
        start = work[1] + rows * max_length
        length = tl.minimum(work[2] - start, max_length)
    spans = (request[0] + batch_index(batch, SPEC.index_map).to(tl.int64) * SPEC.indices + start, length, start)
    if len(request) == 3:
        spans = spans + (request[2] + batch_index(batch, SPEC.weight_map).to(tl.int64) * SPEC.indices + start,)  # type: ignore
    return spans, max_length, longest


@triton.jit
def _load_entries(spans: tl.tuple, first: tl.tensor, height: tl.tensor, UNROLL: tl.constexpr) -> tl.tuple:
    """Loads the entries at `UNROLL` consecutive positions of each bag, starting at `first`."""
    entries: tl.tuple = ()
    for step in tl.static_range(UNROLL):
        row = tl.load(spans[0] + first + step, mask=first + step < spans[1], other=-1).to(tl.uint32)
        is_valid = row < height.to(tl.uint32)
        entries = entries + ((row.to(tl.int64), is_valid, _load_weight(spans, first + step, is_valid)),)
    return entries


@triton.jit
def _load_weight(spans: tl.tuple, position: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    if len(spans) == 4:
        weight = tl.load(spans[3] + position, mask=is_valid, other=0.0).to(tl.float32)
    else:
        weight = tl.full(is_valid.shape, 1.0, tl.float32)
    return weight


@triton.jit
def _result_offsets(batch: tl.tensor, bags: tl.tensor, meta: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """The offset, in elements, at which each bag's pooled row begins."""
    return (batch.to(tl.int64) * SPEC.units + meta[7] + bags.to(tl.int64) * meta[8]) * SPEC.unit
