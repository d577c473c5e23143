"""Rearrangement: the one form in which tile, repeat, split, merge and relayout reach a backend."""

import dataclasses
import math

from jbs.base.checks import Pair, Shape
from jbs.core.operand import Operand
from jbs_kernels.rearrange.specs import Cut


@dataclasses.dataclass(frozen=True)
class Rearrangement:
    """A move between whole matrices and their parts, which lie along the last two batch axes.

    Attributes:
        cuts: For the rows and for the columns.
        merges: Whether the source holds the parts, or the result.
        joint: The batch shape with every part, and every term of a sum.
    """

    cuts: tuple[Cut, Cut]
    merges: bool
    joint: Shape

    def runs(self, source: Operand, out: Operand) -> Pair:
        """The size of the aligned rectangles that lie whole, and in order, in one block on both sides."""
        rows, columns = (
            1 if cut.interleaved else math.gcd(ours, theirs, cut.length if cut.parts > 1 else 0)
            for cut, ours, theirs in zip(self.cuts, source.block, out.block, strict=True)
        )
        return rows, columns
