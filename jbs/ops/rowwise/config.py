"""The tile sizes of the softmax, row reduction and broadcast addition kernels."""

import dataclasses
import math

import numpy as np

from jbs.core.device import Device
from jbs.core.operand import Operand
from jbs.launch.config import LaunchConfig, power_of_2
from jbs.launch.describe import Batches


@dataclasses.dataclass(frozen=True)
class SoftmaxConfig(LaunchConfig):
    """A program takes `block_m` rows, in chunks of `block_n` stored entries."""

    block_m: int
    block_n: int
    register_chunks: int  # the chunks that stay in registers, and so are read only once


@dataclasses.dataclass(frozen=True)
class ReduceConfig(LaunchConfig):
    """A program takes `block_m` rows, `block_n` stored entries at a time."""

    block_m: int
    block_n: int
    num_splits: int  # the programs that share a row


@dataclasses.dataclass(frozen=True)
class BroadcastAddConfig(LaunchConfig):
    """A program writes the same `block_m` x `block_n` tile of `block_slots` consecutive blocks."""

    block_m: int
    block_n: int
    block_slots: int


def for_softmax(out: Operand) -> SoftmaxConfig:
    """The config for softmax and its gradient.

    A chunk has eight entries for each thread. Up to five chunks stay in registers, sized to cover most rows.
    """
    layout = out.pattern
    if layout.is_static:
        lengths = np.diff(layout.tables.row_starts)
        lengths = lengths[lengths > 0]
        blocks = min(lengths.max(), lengths.mean() + lengths.std())
    else:
        blocks = min(layout.grid[1], out.slots_per_row)
    length = math.ceil(blocks) * out.block[1]
    block_n = max(power_of_2(length, 16, 256), power_of_2(length / 5, 16, 2048), out.block[1])
    block_m = min(max(1024 // block_n, 1), out.block[0])
    return SoftmaxConfig(
        block_m, block_n, register_chunks=min(-(-length // block_n), 5), num_warps=max(block_m * block_n // 256, 1)
    )


def for_reduction(x: Operand, batches: Batches, device: Device) -> ReduceConfig:
    """The config for row sums and maxima: 8 KiB in each step, read in contiguous runs of at least 256 bytes."""
    elements, run = 8192 // x.data.dtype.itemsize, 256 // x.data.dtype.itemsize
    length = x.slots_per_row * x.block[1]
    block_n = elements // min(x.block[0], run) if x.transposed else power_of_2(length / 4, min(x.block[1], run), 512)
    block_m = min(elements // block_n, x.block[0])
    # With few rows, SMs would sit idle. So each row is split among programs: first by the batch indices that are summed
    # into it, and then by the steps along it.
    max_splits = max(8 * device.multiprocessors // (batches.matrices * -(-x.shape[0] // block_m)), 1)
    batch_splits = min(max_splits, batches.summed)
    step_splits = max(min(max_splits // batch_splits, int(length) // (4 * block_n)), 1)
    return ReduceConfig(
        block_m, block_n, num_warps=power_of_2(block_m * block_n / 512, 1, 8), num_splits=batch_splits * step_splits
    )


def for_broadcast_add(out: Operand) -> BroadcastAddConfig:
    """The config for a broadcast addition, in which each program writes 16 KiB."""
    elements, block_n = 16384 // out.data.dtype.itemsize, out.block[1]
    block_m = min(out.block[0], elements // block_n)
    return BroadcastAddConfig(block_m, block_n, block_slots=elements // (block_m * block_n), num_warps=8)
