"""The tile sizes of the kernels along rows."""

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
    """The config along rows: chunks of eight entries a thread, and up to five of them held to cover most rows."""
    layout = out.pattern
    if layout.is_static:
        lengths = np.diff(layout.tables.row_starts)
        lengths = lengths[lengths > 0]
        blocks = min(lengths.max(), lengths.mean() + lengths.std())
    else:
        blocks = min(layout.grid[1], out.slots_per_row)
    length = math.ceil(blocks) * out.block[1]
    columns = max(power_of_2(length, 16, 256), power_of_2(length / 5, 16, 2048), out.block[1])
    rows = min(max(1024 // columns, 1), out.block[0])
    return SoftmaxConfig(
        rows, columns, register_chunks=min(-(-length // columns), 5), num_warps=max(rows * columns // 256, 1)
    )


def for_reduction(x: Operand, batches: Batches, device: Device) -> ReduceConfig:
    """The config for sums and maxima along rows: 8 KiB at a time, in runs of at least 256 bytes."""
    elements, run = 8192 // x.data.dtype.itemsize, 256 // x.data.dtype.itemsize
    length = x.slots_per_row * x.block[1]
    columns = elements // min(x.block[0], run) if x.transposed else power_of_2(length / 4, min(x.block[1], run), 512)
    rows = min(elements // columns, x.block[0])
    # Few rows leave the GPU idle, unless programs share the terms of each, and then its steps.
    spare = max(8 * device.multiprocessors // (batches.matrices * -(-x.shape[0] // rows)), 1)
    by_term = min(spare, batches.summed)
    by_step = max(min(spare // by_term, int(length) // (4 * columns)), 1)
    return ReduceConfig(rows, columns, num_warps=power_of_2(rows * columns / 512, 1, 8), num_splits=by_term * by_step)


def for_broadcast_add(out: Operand) -> BroadcastAddConfig:
    """The config for 16 KiB of a sum of two terms."""
    elements, columns = 16384 // out.data.dtype.itemsize, out.block[1]
    rows = min(out.block[0], elements // columns)
    return BroadcastAddConfig(rows, columns, block_slots=elements // (rows * columns), num_warps=8)
