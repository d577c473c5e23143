"""Rearrangement: the one form in which tile, repeat, split, merge and relayout reach a backend."""

import dataclasses
import math

from jbs.base.checks import Pair, Shape
from jbs.core.operand import Operand
from jbs_kernels.rearrange.specs import Partition


@dataclasses.dataclass(frozen=True)
class Rearrangement:
    """A copy between whole matrices and their parts, which lie along the last two batch axes.

    Attributes:
        partitions: How the rows, and the columns, are divided into parts.
        merges: Whether the source holds the parts. Otherwise the result does.
        joint: The batch shape before any sum, with an entry for every part.
    """

    partitions: tuple[Partition, Partition]
    merges: bool
    joint: Shape

    def contiguous_shape(self, source: Operand, out: Operand) -> Pair:
        """The shape of the largest aligned rectangles that are contiguous in one block of both source and result."""
        rows, columns = (
            1
            if partition.interleaved
            else math.gcd(source_block, out_block, partition.length if partition.parts > 1 else 0)
            for partition, source_block, out_block in zip(self.partitions, source.block, out.block, strict=True)
        )
        return rows, columns
