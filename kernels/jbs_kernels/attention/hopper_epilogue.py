"""The epilogue of Hopper's forward pass: normalises a tile row's sums, stores them, and reports any NaN."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jbs_kernels.attention import hopper_chunks as chunks
from jbs_kernels.attention import work_items
from jbs_kernels.attention.forward import finalize_softmax, from_base_2
from jbs_kernels.attention.hopper_mask import report_nan, warpgroup_coords
from jbs_kernels.attention.hopper_producer import WorkTile, part_of
from jbs_kernels.attention.specs import Inputs
from jbs_kernels.attention.tiles import TileCoords, store_per_query
from jbs_kernels.hopper import wgmma
from jbs_kernels.hopper.wgmma import WGMMA_M


@gluon.jit
def thread_sums(probs: gl.tensor) -> gl.tensor:
    """`[64, 4]` sums, one for each of the four threads that hold a row, which take no shuffles."""
    return gl.sum(gl.sum(probs.reshape(WGMMA_M, probs.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def store_results(
    state: gl.tuple,
    inputs: Inputs,
    work: WorkTile,
    outputs: gl.tuple,
    WARPGROUP: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """`state` is `acc`, `row_max` in base 2, and the `thread_sums` of the weights.

    `outputs` begins with the counters, the results as `forward_tile_row` takes them, and TMA's staging tiles.
    """
    counters_ptr, results, staging = outputs[:3]
    acc, item = state[0], work_items.work_item(inputs, work.start, CALL)
    statistics = gl.where(work.steps > 0, state[1], float("-inf")), gl.where(work.steps > 0, gl.sum(state[2], 1), 0.0)
    values: gl.tuple = ()
    for chunk in gl.static_range(len(acc)):
        tile = warpgroup_coords(work, work.matrix, 0, acc[chunk].shape[1], CALL)
        coords = work_items.in_sequence(tile, item, CALL)
        in_base_2 = (
            acc[chunk],
            wgmma.per_row_like(statistics[0], acc[chunk]),
            wgmma.per_row_like(statistics[1], acc[chunk]),
        )
        out, row_max, row_sum = finalize_softmax(from_base_2(in_base_2), inputs, coords, 0, item, CALL)
        values = values + (out,)
    # `gl.max` drops the axis of size 1. With it, a thread would store each value once for every column it holds.
    rows, row_max, row_sum = gl.max(tile.rows, 1), gl.max(row_max, 1), gl.max(row_sum, 1)
    if CALL.paging is None:
        part = part_of(work.work_index, CONFIG)
        if not CONFIG.stores_directly:
            tma.store_wait(0)
        place = work.matrix, work.start, part
        chunks.store_chunks(values, results[0], chunks.slot_of(staging, WARPGROUP), CALL.results[0], place, CONFIG)
        if part == 0:
            store_per_query(results[1], work.matrix, rows, row_max, CALL)
            store_per_query(results[2], work.matrix, rows, row_sum, CALL)
        report_nan(values, counters_ptr, work, CONFIG)
    else:
        PART: gl.constexpr = WARPGROUP if CALL.shares_latent else 0
        _store_item(values, results, work, item, PART, CALL, CONFIG)
        if PART == 0:
            per_row = TileCoords(work.matrix, work.matrix, work.start, 0, rows, (), ())
            work_items.store_statistics(results, per_row, item, row_max, row_sum, CALL)
        report_nan(values, counters_ptr, work, CONFIG, work_items.packed_rows(rows, item, CALL) < item.end)


@gluon.jit
def _store_item(
    values: gl.tuple,
    results: gl.tuple,
    work: WorkTile,
    item: work_items.WorkItem,
    PART: gl.constexpr,
    CALL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """The rows after an item's end belong to another sequence, so TMA cannot store its tiles."""
    if work_items.is_split(item, CALL):
        for chunk in gl.static_range(len(values)):
            tile = warpgroup_coords(work, work.matrix, 0, values[chunk].shape[1], CALL)
            dims = gl.arange(0, values[chunk].shape[1], gl.SliceLayout(0, values[chunk].type.layout))[None, :]
            work_items.store_partial(results[2], tile, CALL.v.starts[PART + chunk] + dims, item, values[chunk], CALL)
    else:
        place = work.matrix, work_items.packed_rows(work.start, item, CALL), PART
        chunks.store_chunks(values, results[0], (), CALL.paging.packed_out, place, CONFIG, item.end)
