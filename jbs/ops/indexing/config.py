"""The tile sizes of the gather and scatter kernels, and the choice between the window and the serial scatter."""

import dataclasses
import math

import numpy as np

from jbs.core.device import Device
from jbs.core.operand import Operand
from jbs.launch.config import LaunchConfig, power_of_2

_SHARED_WINDOW = 8192  # the most 4-byte entries in a shared-memory window
_MOST_SHARED_WINDOWS = 2  # in a usual row. Each window reads the whole source row again.
_MOST_SHARED_SPLITS = 8
_GLOBAL_WINDOW = 2**16  # With one for each SM, the L2 cache holds them all.
_MOST_GLOBAL_SPLITS = 2  # More would cost more in reading the source than they gain from the cache.
_LONGEST_GLOBAL_ROW = 2**22  # A longer row takes more windows, which bounds the scratch.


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
class WindowScatterConfig(LaunchConfig):
    """A program accumulates a window of a result row, in shared memory or else in scratch in global memory."""

    window: int  # the stored entries of the result in one window
    unroll: int  # the steps of 32 entries that a warp loads ahead
    num_splits: int = 1  # the programs that share a row's windows
    scratch_windows: int = 0  # if they are in global memory, their number, which limits that of the programs

    @property
    def is_shared(self) -> bool:
        return not self.scratch_windows


def for_window_scatter(out: Operand, device: Device) -> WindowScatterConfig | str:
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
    if usual <= _MOST_SHARED_WINDOWS * _SHARED_WINDOW:
        windows = -(-longest // _SHARED_WINDOW)
        window = -(-longest // (128 * windows)) * 128
        return WindowScatterConfig(window, unroll=8, num_warps=1, num_splits=min(windows, _MOST_SHARED_SPLITS))
    splits, warps = 1 if usual < 1.25 * _GLOBAL_WINDOW else _MOST_GLOBAL_SPLITS, 8
    window = math.ceil(min(longest, 2 * usual, _LONGEST_GLOBAL_ROW) / splits / (128 * warps)) * 128 * warps
    programs = device.multiprocessors * (2 if usual <= _GLOBAL_WINDOW / 2 else 1)
    return WindowScatterConfig(window, unroll=16, num_warps=warps, num_splits=splits, scratch_windows=programs)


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
