"""The tiles of the kernels that stream memory: pure functions of shapes and of the GPU."""

import dataclasses
import math

import numpy as np

from jbs.backends.device import Device
from jbs.backends.directory import Route
from jbs.backends.gpu.describe import Batches
from jbs.backends.operand import Operand
from jbs_kernels.specs import Rows, Tiles


def cover(size: float, least: int, most: int) -> int:
    """The smallest power of two that covers `size`, kept between `least` and `most`."""
    return min(max(1 << max(math.ceil(size) - 1, 0).bit_length(), least), most)


def for_blocks(source: Operand, out: Operand) -> Tiles:
    """Tiles for a copy into blocks: 8 KiB of whole rows, or squares if they must be transposed."""
    elements = 8192 // out.data.dtype.itemsize
    if source.transposed:
        rows, columns = min(out.block[0], 64), min(out.block[1], 64)
    else:
        rows, columns = min(out.block[0], elements // out.block[1]), out.block[1]
    return Tiles(rows, columns, depth=max(elements // (rows * columns), 1), warps=8)


def for_dense(x: Operand) -> Tiles:
    """Tiles for a copy out of blocks."""
    columns = cover(x.shape[1], 16, 256)
    return Tiles(min(4096 // columns, x.block[0]), columns)


def for_rows(out: Operand) -> Tiles:
    """Tiles along rows: chunks of eight entries a thread, and up to five of them held to cover most rows."""
    layout = out.pattern
    if layout.is_static:
        lengths = np.diff(layout.tables.row_starts)
        lengths = lengths[lengths > 0]
        blocks = min(lengths.max(), lengths.mean() + lengths.std())
    else:
        blocks = min(layout.grid[1], out.slots_per_row)
    length = math.ceil(blocks) * out.block[1]
    columns = max(cover(length, 16, 256), cover(length / 5, 16, 2048), out.block[1])
    rows = min(max(1024 // columns, 1), out.block[0])
    return Tiles(rows, columns, depth=min(-(-length // columns), 5), warps=max(rows * columns // 256, 1))


def for_reduction(x: Operand, batches: Batches, device: Device) -> Tiles:
    """Tiles for sums and maxima along rows: 8 KiB at a time, in runs of at least 256 bytes."""
    elements, run = 8192 // x.data.dtype.itemsize, 256 // x.data.dtype.itemsize
    length = x.slots_per_row * x.block[1]
    columns = elements // min(x.block[0], run) if x.transposed else cover(length / 4, min(x.block[1], run), 512)
    rows = min(elements // columns, x.block[0])
    # Few rows leave the GPU idle, unless programs share the terms of each, and then its steps.
    spare = max(8 * device.multiprocessors // (batches.matrices * -(-x.shape[0] // rows)), 1)
    by_term = min(spare, batches.summed)
    by_step = max(min(spare // by_term, int(length) // (4 * columns)), 1)
    return Tiles(rows, columns, warps=cover(rows * columns / 512, 1, 8), splits=by_term * by_step)


def for_move(source: Operand, out: Operand, route: Route) -> tuple[Tiles, list[bool]]:
    """Tiles for 8 KiB of a move, and for each axis whether a tile's side comes from one block."""
    sides, one_block = [], []
    for cut, run, ours, theirs in zip(route.cuts, route.runs(source, out), out.block, source.block, strict=True):
        run = min(ours, theirs) if cut.interleaved and route.merges else run
        sides.append(run if run >= 16 else ours)
        one_block.append(run >= 16)
    elements = 8192 // out.data.dtype.itemsize
    rows, columns = min(sides[0], elements // sides[1]), sides[1]
    is_stacked = route.merges and not route.cuts[0].interleaved and source.data_batch[-2] == 1
    band = min(route.cuts[0].parts, out.pattern.capacity) if is_stacked else 1
    return Tiles(rows, columns, depth=elements // (rows * columns), warps=8, band=band), one_block


def for_combination(out: Operand) -> Tiles:
    """Tiles for 16 KiB of a sum of two terms."""
    elements, columns = 16384 // out.data.dtype.itemsize, out.block[1]
    rows = min(out.block[0], elements // columns)
    return Tiles(rows, columns, depth=elements // (rows * columns), warps=8)


def for_gather(out: Operand, axis: int) -> Tiles:
    """Tiles for a gather along the rows of `out`, or across its batch."""
    rows, columns = out.block
    if axis == -1:
        rows = max(64 // columns, 1)
    elif axis == -2:
        rows, columns = min(rows, 32), min(columns, 64)
    else:
        rows = min(rows, 2048 // columns)
    return Tiles(rows, columns, depth=cover(out.pattern.capacity, 1, 2048 // (rows * columns)), warps=8)


def for_scatter(axis: int) -> Tiles:
    """Tiles that give each thread one fibre."""
    return Tiles(1, 128, depth=4, warps=4) if axis < -2 else Tiles(32, 8, warps=1)


def _along_logits(rows: Rows, threads: int, depth: int) -> Tiles:
    """One vector a thread, and up to `depth` such tiles at a time. Short rows share a tile."""
    vectors = rows.length // rows.vector
    columns = cover(vectors / depth, 2 * rows.vector if rows.has_ends else 1, threads)
    depth = min(-(-vectors // columns), depth)
    return Tiles(threads // columns, columns, depth, warps=threads // 32, splits=-(-vectors // (columns * depth)))


def for_logit_moments(rows: Rows, device: Device) -> Tiles:
    """Tiles for one read of logits, 8 KiB a step. Programs share a row only if rows are too few to fill the GPU."""
    tiles = _along_logits(rows, 128, 4)
    steps, spare = tiles.splits, max(64 * device.multiprocessors // rows.count, 1)
    repeats = -(-steps // spare)
    return dataclasses.replace(tiles, repeats=repeats, splits=-(-steps // repeats))


def for_logit_gradient(rows: Rows) -> Tiles:
    """Tiles for 8 KiB of the gradient of logits."""
    return _along_logits(rows, 256, 2)
