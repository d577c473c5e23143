"""The gradient of a lookup's per-sample weights, which is an SDDMM. `requests.py` describes the tuples."""

import triton
import triton.language as tl

from jbs_kernels.common.access import batch_index
from jbs_kernels.embedding.requests import (
    load_entries,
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
        owners = piece_owners(request, SPEC)
        for _ in range(tl.sum((owners >= 0).to(tl.int32))):
            owners, _piece, batch, work, meta = next_piece(owners, request, meta_ptr, SPEC)
            _weight_gradients(tables, request, cotangent_ptr, out_ptr, batch, work, meta, SPEC, CONFIG.unroll)
    else:
        batch, work_index, meta = work_item(meta_ptr, SPEC)
        _weight_gradients(tables, request, cotangent_ptr, out_ptr, batch, (work_index,), meta, SPEC, CONFIG.unroll)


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
    cotangent_ptr += result_offsets(batch_index(batch, SPEC.cotangent_map), bags, meta, SPEC)
    spans, max_length, _longest = tile_spans(request, batch, work, rows, meta, SPEC, TILE)
    out_ptr += batch.to(tl.int64) * SPEC.indices + spans[2]
    for first in range(0, max_length, UNROLL):
        entries = load_entries(spans, first, meta[3], UNROLL)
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
