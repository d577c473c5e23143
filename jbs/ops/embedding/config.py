"""The tile sizes of the kernels for embedding bags."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jbs.core.device import Device
from jbs.launch.config import LaunchConfig, power_of_2
from jbs_kernels.embedding.specs import Cut

# The entries in one partial sum of a long run. Fewer would need more memory, and more would lengthen the serial sums.
CHUNK = 32

# The heights of the tables that are swept: too large for the L2 cache, and with room beside a row for five more bits.
SWEPT_HEIGHTS = range(2**17, 2**27)


@dataclasses.dataclass(frozen=True)
class EmbeddingConfig(LaunchConfig):
    """For lookups and for sums by row. `cuts` derives from it a tile for each width of table."""

    block_d: int  # the most columns in a tile
    unroll: int  # the rows that a thread loads before it waits for the first
    vectors_per_thread: int = 1


@dataclasses.dataclass(frozen=True)
class PartialSumsConfig(LaunchConfig):
    """A program makes `block_m` partial sums, `block_d` columns at a time."""

    block_m: int
    block_d: int
    unroll: int  # the rows that a thread loads before it waits for the first


def for_lookup(bag_length: float, dtype: Any) -> EmbeddingConfig:
    """Short bags leave few rows of one bag to load at once, so a thread then has more bags."""
    unroll = power_of_2(bag_length, 1, 8)
    return EmbeddingConfig(512 // np.dtype(dtype).itemsize, unroll, num_warps=2, vectors_per_thread=max(4 // unroll, 1))


def is_swept(heights: Sequence[int], widths: Sequence[int], dtype: Any, indices: int, bag_length: float) -> bool:
    """Whether bags take their rows lowest first. That needs a warp for each bag, and pays if rows often repeat."""
    is_suited = dtype == np.float32 and min(widths) > 64 and all(height in SWEPT_HEIGHTS for height in heights)
    return is_suited and bag_length >= 16 and 4 * indices >= sum(heights)


def for_sweep(is_plain: bool) -> EmbeddingConfig:
    """As many bags at once as the registers hold. Weights and counts need more of them than a plain sum."""
    return EmbeddingConfig(128, unroll=2, num_warps=8, vectors_per_thread=4, maxnreg=64 if is_plain else 80)


def for_packed_lookup(bag_length: float, group_size: int) -> EmbeddingConfig:
    return EmbeddingConfig(16 * group_size, power_of_2(bag_length, 1, min(256 // group_size, 8)), num_warps=1)


def for_weight_gradient(bag_length: float, dtype: Any) -> EmbeddingConfig:
    return EmbeddingConfig(512 // np.dtype(dtype).itemsize, power_of_2(bag_length, 1, 4), num_warps=2)


def for_partial_sums(width: int) -> PartialSumsConfig:
    columns = power_of_2(width, 1, 128)
    return PartialSumsConfig(256 // columns, columns, unroll=8, num_warps=2)


def for_row_sums() -> EmbeddingConfig:
    """One warp, so that finding the longest run of a tile needs no barrier."""
    return EmbeddingConfig(512, unroll=1, num_warps=1, vectors_per_thread=2)


def row_sum_programs(jobs: int, device: Device) -> int:
    """Most of the jobs that there could be may not exist, so programs take turns at them."""
    return min(jobs, 256 * device.multiprocessors)


def cuts(
    widths: Sequence[int], config: EmbeddingConfig, vector: int, least: int = 1
) -> tuple[tuple[Cut, ...], list[int]]:
    """The tiles for tables of these widths, and which one each has.

    Args:
        widths: Positive.
        config: Its `block_d` is the most that a tile has.
        vector: The elements that a thread loads at once.
        least: The fewest columns.
    """
    columns = [power_of_2(width, least, config.block_d) for width in widths]
    kinds = sorted(set(columns))

    def cut(kind: int) -> Cut:
        own = [width for width, theirs in zip(widths, columns, strict=True) if theirs == kind]
        rows = max(32 * config.num_warps * config.vectors_per_thread * vector // kind, 1)
        return Cut(min(rows, 32 * config.num_warps), kind, math.gcd(8, *own), is_split=max(own) > kind)

    return tuple(map(cut, kinds)), [kinds.index(kind) for kind in columns]
