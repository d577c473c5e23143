"""The tile sizes of gathers and scatters, and which scatters are collected in shared memory."""

import dataclasses

import numpy as np

from jbs.core.operand import Operand
from jbs.launch.config import LaunchConfig, power_of_2

_WINDOW = 8192  # entries of 4 bytes
_MOST_WINDOWS = 8  # Each reads the whole row again.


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
    """A program is one warp, which collects part of a row of the result in shared memory."""

    window: int  # the stored entries that it collects at a time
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
    if usual > _MOST_WINDOWS * _WINDOW:
        return (
            f"the result must store at most {_MOST_WINDOWS * _WINDOW:,} entries along the axis, and stores {usual:,.0f}"
        )
    windows = -(-longest // _WINDOW)
    return SharedMemoryScatterConfig(
        -(-longest // (128 * windows)) * 128, unroll=8, num_warps=1, num_splits=min(windows, _MOST_WINDOWS)
    )


def for_gather(out: Operand, axis: int) -> GatherConfig:
    """The config for a gather along the rows of `out`, or across its batch."""
    rows, columns = out.block
    if axis == -1:
        rows = max(64 // columns, 1)
    elif axis == -2:
        rows, columns = min(rows, 32), min(columns, 64)
    else:
        rows = min(rows, 2048 // columns)
    return GatherConfig(
        rows, columns, block_slots=power_of_2(out.pattern.capacity, 1, 2048 // (rows * columns)), num_warps=8
    )


def for_scatter(axis: int) -> ScatterConfig:
    """The config for the serial kernels."""
    return ScatterConfig(128, unroll=4, num_warps=4) if axis < -2 else ScatterConfig(32, unroll=8, num_warps=1)
