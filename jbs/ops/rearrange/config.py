"""The tile sizes and L2 swizzle of `rearrange_kernel`."""

import dataclasses

from jbs.core.operand import Operand
from jbs.launch.config import LaunchConfig
from jbs.ops.rearrange.problem import Rearrangement


@dataclasses.dataclass(frozen=True)
class RearrangeConfig(LaunchConfig):
    """A program writes `tiles_per_program` tiles of `block_m` x `block_n`."""

    block_m: int
    block_n: int
    tiles_per_program: int
    swizzle: int  # the copies of one source that neighbouring programs write, so that it stays in L2


def for_rearrange(source: Operand, out: Operand, problem: Rearrangement) -> tuple[RearrangeConfig, list[bool]]:
    """The config that copies 8 KiB in each program, and for each axis whether a tile reads only one source block."""
    sides, one_block = [], []
    for partition, contiguous, out_block, source_block in zip(
        problem.partitions, problem.contiguous_shape(source, out), out.block, source.block, strict=True
    ):
        contiguous = min(out_block, source_block) if partition.interleaved and problem.merges else contiguous
        sides.append(contiguous if contiguous >= 16 else out_block)
        one_block.append(contiguous >= 16)
    elements = 8192 // out.data.dtype.itemsize
    block_m, block_n = min(sides[0], elements // sides[1]), sides[1]
    is_stacked = problem.merges and not problem.partitions[0].interleaved and source.data_batch[-2] == 1
    swizzle = min(problem.partitions[0].parts, out.pattern.capacity) if is_stacked else 1
    return RearrangeConfig(
        block_m, block_n, tiles_per_program=elements // (block_m * block_n), num_warps=8, swizzle=swizzle
    ), one_block
