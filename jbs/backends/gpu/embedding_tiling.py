"""The choice of tiles for embedding bags and MX4. `Tiles.repeats` is the number of vectors that a thread holds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jbs.backends.device import Device
from jbs.backends.gpu.tiling import cover
from jbs_kernels.embedding.specs import Cut
from jbs_kernels.specs import Tiles

# The entries in one partial sum of a long run. Fewer would need more memory, and more would lengthen the serial sums.
CHUNK = 32

# The heights of the tables that are swept: too large for the L2 cache, and with room beside a row for five more bits.
SWEPT_HEIGHTS = range(2**17, 2**27)


def for_lookup(bag_length: float, dtype: Any) -> Tiles:
    """Short bags leave few rows of one bag to load at once, so a thread then has more bags."""
    depth = cover(bag_length, 1, 8)
    return Tiles(0, 512 // np.dtype(dtype).itemsize, depth, warps=2, repeats=max(4 // depth, 1))


def is_swept(heights: Sequence[int], widths: Sequence[int], dtype: Any, indices: int, bag_length: float) -> bool:
    """Whether bags take their rows lowest first. That needs a warp for each bag, and pays if rows often repeat."""
    is_suited = dtype == np.float32 and min(widths) > 64 and all(height in SWEPT_HEIGHTS for height in heights)
    return is_suited and bag_length >= 16 and 4 * indices >= sum(heights)


def for_sweep(is_plain: bool) -> Tiles:
    """As many bags at once as the registers hold. Weights and counts need more of them than a plain sum."""
    return Tiles(0, 128, depth=2, warps=8, repeats=4, registers=64 if is_plain else 80)


def for_packed_lookup(bag_length: float, group_size: int) -> Tiles:
    return Tiles(0, 16 * group_size, cover(bag_length, 1, min(256 // group_size, 8)), warps=1)


def for_weight_gradient(bag_length: float, dtype: Any) -> Tiles:
    return Tiles(0, 512 // np.dtype(dtype).itemsize, cover(bag_length, 1, 4), warps=2)


def for_partial_sums(width: int) -> Tiles:
    columns = cover(width, 1, 128)
    return Tiles(256 // columns, columns, depth=8, warps=2)


def for_row_sums() -> Tiles:
    """One warp, so that finding the longest run of a tile needs no barrier."""
    return Tiles(0, 512, depth=1, warps=1, repeats=2)


def row_sum_programs(jobs: int, device: Device) -> int:
    """Most of the jobs that there could be may not exist, so programs take turns at them."""
    return min(jobs, 256 * device.multiprocessors)


def for_quantize(group_size: int, dtype: Any) -> Tiles:
    """A thread has 32 elements."""
    warps = np.dtype(dtype).itemsize
    return Tiles(1024 * warps // group_size, group_size, warps=warps)


def for_dequantize() -> Tiles:
    return Tiles(128, 0)


def cuts(widths: Sequence[int], tiles: Tiles, vector: int, least: int = 1) -> tuple[tuple[Cut, ...], list[int]]:
    """The tiles for tables of these widths, and which one each has.

    Args:
        widths: Positive.
        tiles: Its `columns` are the most that a tile has.
        vector: The elements that a thread loads at once.
        least: The fewest columns.
    """
    columns = [cover(width, least, tiles.columns) for width in widths]
    kinds = sorted(set(columns))

    def cut(kind: int) -> Cut:
        own = [width for width, theirs in zip(widths, columns, strict=True) if theirs == kind]
        rows = max(32 * tiles.warps * tiles.repeats * vector // kind, 1)
        return Cut(min(rows, 32 * tiles.warps), kind, math.gcd(8, *own), is_split=max(own) > kind)

    return tuple(map(cut, kinds)), [kinds.index(kind) for kind in columns]
