"""The tile sizes of the kernels that convert and transpose."""

import dataclasses

from jbs.core.operand import Operand
from jbs.launch.config import LaunchConfig, power_of_2


@dataclasses.dataclass(frozen=True)
class ConvertConfig(LaunchConfig):
    """A program writes a `block_m` x `block_n` tile: of a dense result, or of `block_slots` consecutive blocks."""

    block_m: int
    block_n: int
    block_slots: int = 1


def for_to_sparse(source: Operand, out: Operand) -> ConvertConfig:
    """The config for a copy into blocks: 8 KiB tiles as wide as a block, or at most 64 x 64 for a transpose."""
    elements = 8192 // out.data.dtype.itemsize
    if source.transposed:
        block_m, block_n = min(out.block[0], 64), min(out.block[1], 64)
    else:
        block_m, block_n = min(out.block[0], elements // out.block[1]), out.block[1]
    return ConvertConfig(block_m, block_n, block_slots=max(elements // (block_m * block_n), 1), num_warps=8)


def for_to_dense(x: Operand) -> ConvertConfig:
    """The config for a copy from blocks into a dense matrix. A tile stays within one block row."""
    block_n = power_of_2(x.shape[1], 16, 256)
    return ConvertConfig(min(4096 // block_n, x.block[0]), block_n)
