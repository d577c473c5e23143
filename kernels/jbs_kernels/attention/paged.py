"""The portable kernels of paged attention. A program takes one work item for one key head."""

import triton
import triton.language as tl

from jbs_kernels.attention.combine import merge_splits
from jbs_kernels.attention.forward import forward_tile_row
from jbs_kernels.attention.main_loop import tile_row_of
from jbs_kernels.attention.specs import Inputs, PagedInputs
from jbs_kernels.attention.tiles import store_per_query, tile_coords, tile_offsets
from jbs_kernels.attention.work_items import in_sequence, partial_rows, partial_statistics, read_item


@triton.jit
def paged_decode_kernel(
    raw_inputs: tl.tuple,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Serves the sequences with few new tokens. It runs first, so the results are new arrays."""
    _serve_item(Inputs(*raw_inputs), (out_ptr, lse_ptr, partials_ptr), CALL, CONFIG)


@triton.jit
def paged_prefill_kernel(raw_inputs: tl.tuple, results: tl.tuple, CALL: tl.constexpr, CONFIG: tl.constexpr) -> None:
    """Serves the other sequences, and writes their rows into the same results."""
    _serve_item(Inputs(*raw_inputs), results, CALL, CONFIG)


@triton.jit
def _serve_item(inputs: Inputs, results: tl.tuple, CALL: tl.constexpr, CONFIG: tl.constexpr) -> None:
    tile_row = tile_row_of(tl.program_id(0), inputs, CALL, CONFIG)
    if tile_row.index < tl.load(PagedInputs(*inputs.paged).counts):
        forward_tile_row(tile_row, inputs, results, CALL, CONFIG, False)


@triton.jit
def paged_merge_kernel(
    items_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    results: tl.tuple,
    CALL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Merges the tile rows that were split into (out, lse), `block_m` rows at a time."""
    WORK: tl.constexpr = CALL.paging.work
    BLOCKS: tl.constexpr = (WORK.rows + CONFIG.block_m - 1) // CONFIG.block_m
    PER_TILE_ROW: tl.constexpr = BLOCKS * CALL.schedule.matrices
    STRIDE: tl.constexpr = CALL.schedule.matrices * WORK.rows
    partials = (partials_ptr,) + partial_statistics(partials_ptr, CALL)
    for index in range(tl.program_id(0), tl.load(counts_ptr + 1) * PER_TILE_ROW, tl.num_programs(0)):
        item = read_item(items_ptr, tl.load(counts_ptr + 2 + index // PER_TILE_ROW))
        first, matrix = index % BLOCKS * CONFIG.block_m, index % PER_TILE_ROW // BLOCKS
        if item.start + first < item.end:
            tile = tile_coords(matrix, item.number * WORK.block_m + first, 0, CALL, CONFIG)
            rows, exists = partial_rows(matrix, tile.rows.reshape(CONFIG.block_m), item, CALL)
            counts = tl.where(exists, item.num_splits, 0)
            out, row_max, row_sum = merge_splits(partials, rows, rows, counts, STRIDE, item.num_splits, CALL.v, CONFIG)
            coords, dims = in_sequence(tile, item, CALL), tl.arange(0, out.shape[1])[None, :]
            offsets, is_row = tile_offsets(CALL.results[0], coords.batch_heads, coords.rows, dims)
            tl.store(results[0] + offsets, out.to(results[0].dtype.element_ty), is_row & (dims < CALL.v.head_dim))
            store_per_query(results[1], coords.batch_heads, coords.rows, (row_max + tl.log(row_sum))[:, None], CALL)
