"""The tile sizes of the kernel that rearranges."""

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


def for_rearrange(source: Operand, out: Operand, route: Rearrangement) -> tuple[RearrangeConfig, list[bool]]:
    """The config for 8 KiB of a move, and for each axis whether a tile's side comes from one block."""
    sides, one_block = [], []
    for cut, run, ours, theirs in zip(route.cuts, route.runs(source, out), out.block, source.block, strict=True):
        run = min(ours, theirs) if cut.interleaved and route.merges else run
        sides.append(run if run >= 16 else ours)
        one_block.append(run >= 16)
    elements = 8192 // out.data.dtype.itemsize
    rows, columns = min(sides[0], elements // sides[1]), sides[1]
    is_stacked = route.merges and not route.cuts[0].interleaved and source.data_batch[-2] == 1
    band = min(route.cuts[0].parts, out.pattern.capacity) if is_stacked else 1
    return RearrangeConfig(
        rows, columns, tiles_per_program=elements // (rows * columns), num_warps=8, swizzle=band
    ), one_block
