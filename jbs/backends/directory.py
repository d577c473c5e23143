"""What the routines that look up single blocks share: the tables for it, and the ways that they lead."""

import dataclasses
import math

from jbs import checks, tables
from jbs.backends.operand import Operand
from jbs.checks import Pair, Shape
from jbs.tables import Table
from jbs_kernels.specs import Cut

# The most cells of the grid for each slot at which a table of all the cells is still small beside the blocks.
_CELLS_PER_SLOT = 64


def directory(x: Operand) -> tuple[Table, ...]:
    """Finds a block's slot: one table over the grid as it is stored or, if that would be large, `x.lines` to search."""
    if math.prod(x.pattern.grid) <= min(_CELLS_PER_SLOT * x.pattern.capacity, checks.MAX_EXTENT):
        return (tables.slot_grid(x.pattern.tables),)
    return x.lines


@dataclasses.dataclass(frozen=True)
class Route:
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


def without(batch: Shape, axis: int) -> Shape:
    """`batch` with size 1 along `axis`, if that is a batch axis. It counts from the end of the dense shape."""
    return tuple(1 if place == axis + 2 else batch[place] for place in range(-len(batch), 0))
