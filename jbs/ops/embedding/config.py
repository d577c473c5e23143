"""Tile sizes for the pooled lookup and segment sum kernels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jbs.core.device import Device
from jbs.launch.config import LaunchConfig, power_of_2
from jbs_kernels.embedding.specs import TileShape

# The fan-in of the tree that sums a long segment. A smaller one needs more memory, and a larger one longer serial sums.
CHUNK = 32

# The table heights for which a lookup may sort its indices. Smaller tables mostly hit the L2 cache anyway. For larger
# ones, a 32-bit sort key has no room for both the row and five bits of position.
SORTED_LOOKUP_HEIGHTS = range(2**17, 2**27)


@dataclasses.dataclass(frozen=True)
class EmbeddingConfig(LaunchConfig):
    """The config of a lookup or a segment sum. `tile_shapes` derives from it a tile for each table width."""

    block_d: int  # the most columns in a tile
    unroll: int  # the row loads that a thread keeps in flight
    vectors_per_thread: int = 1


@dataclasses.dataclass(frozen=True)
class PartialSumsConfig(LaunchConfig):
    """Each program computes `block_m` partial sums, `block_d` columns at a time."""

    block_m: int
    block_d: int
    unroll: int  # the row loads that a thread keeps in flight


def for_lookup(bag_length: float, dtype: Any) -> EmbeddingConfig:
    """A short bag has few rows to load at once, so each thread then takes more bags to keep its loads in flight."""
    unroll = power_of_2(bag_length, 1, 8)
    return EmbeddingConfig(512 // np.dtype(dtype).itemsize, unroll, num_warps=2, vectors_per_thread=max(4 // unroll, 1))


def for_long_bags(dtype: Any) -> EmbeddingConfig:
    """The pieces are done by then, and too few bags are left to fill the GPU, so only the loads in flight count.

    With tiles of several shapes, so long a loop would take over a minute to compile.
    """
    return EmbeddingConfig(512 // np.dtype(dtype).itemsize, unroll=32, num_warps=1, maxnreg=255)


def piece_size(indices: int, bag_length: float) -> int:
    """The indices in a piece of a long bag.

    One program reads a piece, and one reads all of a bag's partial sums, so about the square root of its length
    balances the two. If there are enough bags to fill the GPU, those of the usual length stay whole.
    """
    return power_of_2(max(math.sqrt(bag_length) / 2, min(2 * bag_length, indices / 2**13)), 64, 2048)


def sorts_indices(heights: Sequence[int], widths: Sequence[int], dtype: Any, indices: int, bag_length: float) -> bool:
    """Whether a lookup reads each bag's rows in increasing order, for more hits in the L2 cache.

    Sorting needs a whole warp for each bag, and pays off only if rows often repeat. Bags that are cut into pieces
    are not sorted.
    """
    is_suited = dtype == np.float32 and min(widths) > 64 and all(height in SORTED_LOOKUP_HEIGHTS for height in heights)
    return is_suited and 16 <= bag_length <= piece_size(indices, bag_length) and 4 * indices >= sum(heights)


def for_sorted_lookup(is_plain_sum: bool) -> EmbeddingConfig:
    """Runs as many bags at once as the registers allow. Weights and means need more registers than a plain sum."""
    return EmbeddingConfig(128, unroll=2, num_warps=8, vectors_per_thread=4, maxnreg=64 if is_plain_sum else 80)


def for_mx4_lookup(bag_length: float, group_size: int) -> EmbeddingConfig:
    return EmbeddingConfig(16 * group_size, power_of_2(bag_length, 1, min(256 // group_size, 8)), num_warps=1)


def for_weight_gradient(bag_length: float, dtype: Any) -> EmbeddingConfig:
    return EmbeddingConfig(512 // np.dtype(dtype).itemsize, power_of_2(bag_length, 1, 4), num_warps=2)


def for_partial_sums(width: int) -> PartialSumsConfig:
    columns = power_of_2(width, 1, 128)
    return PartialSumsConfig(256 // columns, columns, unroll=8, num_warps=2)


def for_row_sums() -> EmbeddingConfig:
    """Uses one warp, so that finding the longest segment of a tile needs no barrier."""
    return EmbeddingConfig(512, unroll=1, num_warps=1, vectors_per_thread=2)


def row_sum_programs(work_items: int, device: Device) -> int:
    """The grid size. `work_items` is only an upper bound, often a loose one, so the grid is capped and loops."""
    return min(work_items, 256 * device.multiprocessors)


def tile_shapes(
    widths: Sequence[int], config: EmbeddingConfig, vector: int, min_columns: int = 1
) -> tuple[tuple[TileShape, ...], list[int]]:
    """Returns the distinct tile shapes for tables of these widths, and the index of each table's shape.

    Args:
        widths: The tables' widths, all positive.
        config: Its `block_d` is the most columns that a tile may have.
        vector: The number of elements that a thread loads at once.
        min_columns: The fewest columns that a tile may have.
    """
    columns = [power_of_2(width, min_columns, config.block_d) for width in widths]
    block_ds = sorted(set(columns))

    def tile_shape(block_d: int) -> TileShape:
        served = [width for width, chosen in zip(widths, columns, strict=True) if chosen == block_d]
        rows = max(32 * config.num_warps * config.vectors_per_thread * vector // block_d, 1)
        return TileShape(
            min(rows, 32 * config.num_warps), block_d, math.gcd(8, *served), spans_tiles=max(served) > block_d
        )

    return tuple(map(tile_shape, block_ds)), [block_ds.index(block_d) for block_d in columns]
