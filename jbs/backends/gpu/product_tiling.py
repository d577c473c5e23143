"""The tiles of products: pure functions of shapes and of the GPU.

Hopper's 16-bit tiles were measured. The others follow from the limits on registers and shared memory.
"""

import dataclasses
import math

from jbs.backends.device import Device
from jbs.backends.gpu.describe import Batches, is_aligned
from jbs.backends.gpu.tiling import cover
from jbs.backends.operand import Operand
from jbs.checks import Pair
from jbs.layout import grid_of
from jbs_kernels.specs import Tiles

# Shared memory that a product's kernel needs beside its pipeline, for barriers and layout changes.
_RESERVED_BYTES = 2048
_CACHE_LINE = 128
# How much of one operand stays in L2 while the other streams past.
_HOPPER_CACHED_BYTES = 2**25


def _largest_tile(rows: int, x: Operand, method: str, device: Device) -> tuple[int, int]:
    """The tallest tile within `rows`, and how wide it may then be."""
    if x.data.dtype.itemsize == 4:  # Exact float32 runs on plain FMAs, which the compiler unrolls.
        return (min(rows, 64), 64) if method == "ieee" else (min(rows, 128), 128)
    rows = min(rows, 128)
    if device.is_hopper:
        return rows, 512 if rows <= 32 else 256
    return rows, 128 if rows == 128 else 256


def _may_widen(a: Operand, b: Operand, block: Pair, device: Device) -> bool:
    """Whether a 64 x 512 tile can serve. It reads a tenth less from L2 than two tiles of half its width.

    But it has a multiprocessor to itself, where nothing hides its start and end, so it needs a long sum,
    and the aligned rows without which loads are not pipelined.
    """
    return device.is_hopper and a.data.dtype.itemsize == 2 and block == (64, 64) and is_aligned(a) and is_aligned(b)


def _product_tiles(rows: int, columns: int, depth: int, x: Operand, method: str, device: Device) -> Tiles:
    """Completes a product's tile with a depth of at most `depth`, warps and stages."""
    size, area = x.data.dtype.itemsize, rows * columns
    is_exact = size == 4 and method == "ieee"
    # A tile of eight warps has a multiprocessor to itself. Smaller ones must share it to keep it busy.
    warps = cover(area / 512, 1, 8) if is_exact else 8 if area > 128 * 128 else cover(area / 1024, 1, 4)
    budget = (device.shared_memory // (2 if device.is_hopper and warps < 8 else 1)) - _RESERVED_BYTES
    depth = min(depth, 16 if is_exact else _CACHE_LINE // size)
    while depth > 16 and 3 * (rows + columns) * depth * size > budget:
        depth //= 2
    stages = min(budget // ((rows + columns) * depth * size), 4 if size == 2 and area > 64 * 64 else 3)
    swap = device.is_hopper and rows < 64 <= columns
    return Tiles(rows, columns, depth, warps, stages, swap, tma=device.is_hopper)


def for_walk(a: Operand, b: Operand, out: Operand, batches: Batches, method: str, device: Device) -> Tiles:
    """Tiles for `a @ b.T` with a sparse `a`."""
    rows, columns = _largest_tile(a.block[0], a, method, device)
    if out.is_sparse or b.is_sparse:
        columns = min(columns, 128, out.block[1] if out.is_sparse else b.block[0])
        tiles = _product_tiles(rows, columns, a.block[1], a, method, device)
        return _for_meeting(tiles, a, b, out, batches, device) if b.is_sparse else tiles

    def programs(width: int) -> int:
        return batches.matrices * math.prod(grid_of(out.shape, (rows, width)))

    stored_length = a.slots_per_row * a.block[1]
    is_filled = -out.shape[1] % 512 <= out.shape[1] // 16 and programs(512) >= 4 * device.multiprocessors
    if _may_widen(a, b, a.block, device) and stored_length >= 768 and is_filled:
        columns = 512
    columns = cover(out.shape[1], 16, columns)
    while columns > 64 and programs(columns) < device.multiprocessors:
        columns //= 2
    tiles = _product_tiles(rows, columns, a.block[1], a, method, device)
    is_plain = batches.summed == 1 and a.block[0] == rows and out.data.dtype.itemsize == 2
    if device.is_hopper and (rows, columns) == (128, 256) and is_plain:
        for repeats in (2,) if out.transposed else (4, 2):
            if out.shape[1] % (columns * repeats) == 0 and programs(columns * repeats) >= 3 * device.multiprocessors:
                return dataclasses.replace(tiles, repeats=repeats, band=2)
    return dataclasses.replace(tiles, band=1 if columns == 512 else 2)


def _for_meeting(tiles: Tiles, a: Operand, b: Operand, out: Operand, batches: Batches, device: Device) -> Tiles:
    """Adapts `tiles` to two sparse operands."""
    b_share = b.pattern.capacity / math.prod(b.pattern.grid)
    meetings = b_share * a.slots_per_row  # for each block of the result
    if meetings < 8:  # The setup counts, and more warps shorten it.
        return dataclasses.replace(tiles, warps=8) if tiles.rows * tiles.columns == 128 * 128 else tiles
    if not (device.is_hopper and out.is_sparse):
        return tiles
    is_whole = a.block == b.block == (tiles.rows, tiles.depth) and a.shape[1] % tiles.depth == 0
    is_busy = batches.summed == 1 and batches.matrices * out.pattern.capacity >= 6 * device.multiprocessors
    if is_whole and is_busy and tiles.rows <= 64 and a.data.dtype.itemsize == 2 and b_share > 1 / 3:
        return dataclasses.replace(tiles, twins=True, band=32)
    if math.prod(b.data.shape[-3:]) * b.data.dtype.itemsize > _HOPPER_CACHED_BYTES:
        return dataclasses.replace(tiles, band=min(2048 // out.block[1], 32))
    return tiles


def gathers_better_transposed(a: Operand, b: Operand, out: Operand) -> bool:
    """Whether `a @ b.T` should be sampled as its transpose, so that gathers read whole cache lines."""
    return b.transposed and not a.transposed and out.block[1] * b.data.dtype.itemsize < _CACHE_LINE


def for_sample(a: Operand, b: Operand, out: Operand, batches: Batches, method: str, device: Device) -> Tiles:
    """Tiles for the stored blocks of `a @ b.T`, both dense."""
    capacity, length = out.pattern.capacity, batches.summed * a.shape[1]
    rows, columns = _largest_tile(out.block[0], a, method, device)
    if not b.transposed:  # Gathered along k: spend the shared memory on whole cache lines, not on width.
        columns = min(columns, 256)

    def programs(width: int) -> int:
        return max(batches.matrices * capacity * math.prod(out.block) // (rows * width), 1)

    # A wide tile pays if k is long enough for reads to matter, and the rows have the blocks to fill it.
    stored_width = out.slots_per_row * out.block[1]
    is_filled = stored_width >= 768 and programs(512) >= 1.5 * device.multiprocessors
    if _may_widen(a, b, out.block, device) and a.shape[1] >= 2048 and is_filled:
        return dataclasses.replace(_product_tiles(rows, 512, 64, a, method, device), band=64, halves=True)
    columns = cover(min(stored_width, 2 * length), out.block[1], columns)
    most_splits = max(length // 1024, 1)
    while columns > max(out.block[1], 64) and programs(columns) * most_splits < device.multiprocessors:
        columns //= 2
    tiles = _product_tiles(rows, columns, cover(a.shape[1], 16, 64), a, method, device)
    if device.is_hopper and (rows, columns, tiles.depth) == (64, 256, 32) and not b.transposed:
        tiles = dataclasses.replace(tiles, depth=64, stages=2)  # Whole cache lines matter more than stages.
    if programs(columns) <= (2 if rows <= 32 else 4) * device.multiprocessors * batches.matrices:
        return dataclasses.replace(tiles, splits=min(max(device.multiprocessors // programs(columns), 1), most_splits))
    # Each matrix takes several waves of programs, so their order matters.
    halves = rows <= 32 and columns >= max(256, 4 * out.block[1])
    return dataclasses.replace(tiles, band=128 if columns == 512 else 2048 // rows, halves=halves)


def for_ragged_product(x: Operand, w: Operand, out: Operand, method: str, device: Device) -> Tiles:
    """Tiles that are about as tall as a group, so that small groups mostly read their matrix once."""
    groups = w.data.shape[-3]
    rows, columns = _largest_tile(cover(1.5 * x.shape[0] / groups, 16, 128), x, method, device)
    columns = cover(out.shape[1], 16, min(columns, 256 if rows == 128 else 128))
    turns = math.prod(out.data_batch) * max(x.shape[0] // rows, min(groups, x.shape[0]))
    while columns > 64 and turns * out.shape[1] < columns * device.multiprocessors:
        columns //= 2
    return dataclasses.replace(_product_tiles(rows, columns, cover(x.shape[1], 16, 64), x, method, device), band=8)


def for_ragged_sums(x: Operand, out: Operand, method: str, device: Device) -> Tiles:
    """Tiles for `x.T @ y` in each group. They shrink until there are enough to fill the GPU."""
    rows, columns = _largest_tile(cover(out.shape[0], 16, 128), x, method, device)
    columns = cover(out.shape[1], 16, min(columns, 256))
    while max(rows, columns) > 64 and math.prod(out.data.shape) < 2 * rows * columns * device.multiprocessors:
        rows, columns = (rows, columns // 2) if columns >= rows else (rows // 2, columns)
    depth = cover(x.shape[0] / out.data.shape[-3], 16, 64)
    return dataclasses.replace(_product_tiles(rows, columns, depth, x, method, device), band=8)
