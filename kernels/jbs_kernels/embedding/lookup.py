"""Pooled lookups in table-batched embeddings (TBE), and the gradient of their per-sample weights.

Each program handles `TILE.block_m` bags of one feature. These tuples are indexed by position:

- `request` is (0 indices, 1 offsets, 2 weights), where the weights are optional. The offsets never decrease and lie
  within the indices. The indices themselves may hold any value.
- `meta` is the feature's `specs.Metadata`: (0 first work index, 1 tile shape, 2 table slot, 3 height, 4 width, 5 first
  bag, 6 number of bags, 7 output start, 8 output stride).
- `spans` locates each bag in the request: (0 pointer to its indices, 1 length, 2 start, 3 pointer to its weights),
  where the last is present only if there are weights.
- An `entry` is one index of each bag: (0 row, 1 whether the table has that row, 2 weight).
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import batch_index
from jbs_kernels.embedding.tables import as_multiple_of, feature_metadata, select_pointer
from jbs_kernels.quantize.mx4 import UNPACK_FACTOR, as_words, load_group, stack_columns, unpack_group

SORT_WINDOW = tl.constexpr(32)  # A warp finds the minimum of this many values in one instruction.
_CONSUMED = tl.constexpr(2**32 - 1)  # The sort key of an index that is invalid or has already been added.


@triton.jit
def lookup_kernel(
    tables: tl.tuple,
    request: tl.tuple,
    meta_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes one tile of the pooled result, with `CONFIG.unroll` row loads in flight for each bag."""
    batch, work_index, meta = _work_item(meta_ptr, SPEC)
    table_ptr = select_pointer(tables, meta[2])
    for shape_index in tl.static_range(len(SPEC.tile_shapes)):
        if meta[1] == shape_index:
            _pool_tile(
                table_ptr, request, out_ptr, batch, work_index, meta, SPEC, SPEC.tile_shapes[shape_index], CONFIG.unroll
            )


@triton.jit
def weight_gradient_kernel(
    tables: tl.tuple,
    request: tl.tuple,
    meta_ptr: tl.tensor,
    cotangent_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SPEC: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """For each index in a tile of bags, computes the dot product of its row with its bag's cotangent.

    The output must begin as zeros, because nothing is stored for an invalid index.
    """
    batch, work_index, meta = _work_item(meta_ptr, SPEC)
    table_ptr = select_pointer(tables, meta[2])
    for shape_index in tl.static_range(len(SPEC.tile_shapes)):
        if meta[1] == shape_index:
            _weight_gradient_tile(
                table_ptr,
                request,
                cotangent_ptr,
                out_ptr,
                batch,
                work_index,
                meta,
                SPEC,
                SPEC.tile_shapes[shape_index],
                CONFIG.unroll,
            )


@triton.jit
def _pool_tile(
    table_ptr: tl.tensor,
    request: tl.tuple,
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
    if SPEC.group_size:
        acc = _pool_mx4(table_ptr, request, batch, work_index * TILE.block_m, first_column, meta, SPEC, TILE, UNROLL)
    else:
        table_ptr += batch_index(batch, SPEC.table_map).to(tl.int64) * meta[3] * width
        spans, max_length = _bag_spans(request, batch, bags, meta, SPEC)
        state = tl.zeros((TILE.block_m, TILE.block_d), tl.float32), tl.zeros((TILE.block_m, 1), tl.int32)
        if SPEC.sorts_indices:
            state = _pool_sorted(state, table_ptr, columns, width, spans, max_length, meta[3], UNROLL)
        else:
            for first in range(0, max_length, UNROLL):
                entries = _load_entries(spans, first, meta[3], UNROLL)
                for step in tl.static_range(UNROLL):
                    state = _accumulate(state, table_ptr, columns, width, entries[step])
        acc = _normalize(state[0], state[1], SPEC)
    offsets = _result_offsets(batch, bags, meta, SPEC) + columns
    tl.store(out_ptr + offsets, acc, mask=(bags < meta[6]) & (columns < width))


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
    first_bag: tl.tensor,
    first_column: tl.tensor,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Pools a `[block_m, block_d]` tile from an MX4 table, dequantising as it goes.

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

    spans, max_length = _bag_spans(request, batch, first_bag + lanes // GROUPS_PER_BAG, meta, SPEC)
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
    return (_normalize(stack_columns(accs), count[:, None], SPEC) * UNPACK_FACTOR).reshape(TILE.block_m, TILE.block_d)


@triton.jit
def _weight_gradient_tile(
    table_ptr: tl.tensor,
    request: tl.tuple,
    cotangent_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    work_index: tl.tensor,
    meta: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Computes and stores the weight gradients of `block_m` bags, `UNROLL` indices of each at a time."""
    width = as_multiple_of(meta[4], TILE.vector)
    bags = work_index * TILE.block_m + tl.arange(0, TILE.block_m)[:, None]
    table_ptr += batch_index(batch, SPEC.table_map).to(tl.int64) * meta[3] * width
    cotangent_ptr += _result_offsets(batch_index(batch, SPEC.cotangent_map), bags, meta, SPEC)
    spans, max_length = _bag_spans(request, batch, bags, meta, SPEC)
    out_ptr += batch.to(tl.int64) * SPEC.indices + spans[2]
    count = tl.zeros((TILE.block_m, 1), tl.int32)
    if SPEC.is_mean:
        for first in range(max_length):
            count += _load_entries(spans, first, meta[3], 1)[0][1].to(tl.int32)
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
            product = _normalize(tl.sum(accs[step], 1, keep_dims=True), count, SPEC)
            tl.store(out_ptr + first + step, product, mask=entries[step][1])


@triton.jit
def _work_item(meta_ptr: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Returns this program's batch index, its work index within its feature, and that feature's metadata."""
    work_index = tl.program_id(0) % SPEC.work_items
    meta = feature_metadata(meta_ptr, work_index, SPEC)
    return tl.program_id(0) // SPEC.work_items, work_index - meta[0], meta


@triton.jit
def _bag_spans(request: tl.tuple, batch: tl.tensor, bags: tl.tensor, meta: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Returns the `spans` of some bags of a feature, and the length of the longest."""
    offsets_ptr = request[1] + batch_index(batch, SPEC.offset_map).to(tl.int64) * (SPEC.bags + 1) + meta[5] + bags
    start = tl.load(offsets_ptr, mask=bags < meta[6], other=0)
    length = tl.load(offsets_ptr + 1, mask=bags < meta[6], other=0) - start
    spans = (request[0] + batch_index(batch, SPEC.index_map).to(tl.int64) * SPEC.indices + start, length, start)
    if len(request) == 3:
        spans = spans + (request[2] + batch_index(batch, SPEC.weight_map).to(tl.int64) * SPEC.indices + start,)  # type: ignore
    return spans, tl.max(length)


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
def _normalize(acc: tl.tensor, count: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Divides a bag's sum by its count of valid indices, if the pooling mode is the mean."""
    if SPEC.is_mean:
        acc = tl.div_rn(acc, tl.maximum(count, 1).to(tl.float32))
    return acc


@triton.jit
def _result_offsets(batch: tl.tensor, bags: tl.tensor, meta: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """The offset, in elements, at which each bag's pooled row begins."""
    return (batch.to(tl.int64) * SPEC.units + meta[7] + bags.to(tl.int64) * meta[8]) * SPEC.unit
