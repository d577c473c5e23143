"""The tile sizes of the gather and scatter kernels, and the choice between shared-memory and serial scatter."""

import dataclasses

import numpy as np

from jbs.core.operand import Operand
from jbs.launch.config import LaunchConfig, power_of_2

_WINDOW = 8192  # the most 4-byte entries in a shared-memory window
_MAX_WINDOWS = 8  # Each window reads the whole source row again.


@dataclasses.dataclass(frozen=True)
class GatherConfig(LaunchConfig):
    """A program writes the same `block_m` x `block_n` tile of `block_slots` consecutive blocks."""

    block_m: int
    block_n: int
    block_slots: int


@dataclasses.dataclass(frozen=True)
class ScatterConfig(LaunchConfig):
    """Each thread scatters one line: the entries that differ only along the axis."""

    block_lines: int
    unroll: int  # the entries that a thread loads before it writes the first


@dataclasses.dataclass(frozen=True)
class SharedMemoryScatterConfig(LaunchConfig):
    """A program is one warp, which accumulates a window of a result row in shared memory."""

    window: int  # the stored entries of the result in one window
    unroll: int  # the steps of 32 entries that it loads ahead
    num_splits: int  # the programs that share a row's windows


def for_shared_memory_scatter(out: Operand) -> SharedMemoryScatterConfig | str:
    """The config for a scatter along the rows of `out`, or the reason to use the serial kernel."""
    if out.data.dtype.itemsize > 4:
        return f"values must have at most 32 bits, and are {out.data.dtype}"
    if out.pattern.is_static:
        lengths = np.maximum(np.diff(out.csr[0]), 1) * float(out.block[1])
        longest, usual = int(lengths.max()), np.average(lengths, weights=lengths)
    else:
        width = out.oriented(out.pattern.grid)[1]
        longest = max(min(out.pattern.capacity, width), 1) * out.block[1]
        usual = min(out.slots_per_row, width) * out.block[1]
    if usual > _MAX_WINDOWS * _WINDOW:
        return (
            f"the result must store at most {_MAX_WINDOWS * _WINDOW:,} entries along the axis, and stores {usual:,.0f}"
        )
    windows = -(-longest // _WINDOW)
    return SharedMemoryScatterConfig(
        -(-longest // (128 * windows)) * 128, unroll=8, num_warps=1, num_splits=min(windows, _MAX_WINDOWS)
    )


def for_gather(out: Operand, axis: int) -> GatherConfig:
    """The config for a gather along `axis`. For `axis=-2`, `out` is already transposed."""
    block_m, block_n = out.block
    if axis == -1:
        block_m = max(64 // block_n, 1)
    elif axis == -2:
        block_m, block_n = min(block_m, 32), min(block_n, 64)
    else:
        block_m = min(block_m, 2048 // block_n)
    return GatherConfig(
        block_m, block_n, block_slots=power_of_2(out.pattern.capacity, 1, 2048 // (block_m * block_n)), num_warps=8
    )


def for_scatter(axis: int) -> ScatterConfig:
    """The config for the serial scatter kernels, in which one thread handles each line."""
    return ScatterConfig(128, unroll=4, num_warps=4) if axis < -2 else ScatterConfig(32, unroll=8, num_warps=1)
