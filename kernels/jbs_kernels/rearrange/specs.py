"""What the rearranging kernel knows at compile time about each axis."""

import dataclasses

from jbs_kernels.common.specs import BatchMap


@dataclasses.dataclass(frozen=True)
class Cut:
    """How the rows, or the columns, of a whole matrix are dealt out to its parts."""

    length: int  # of a part
    parts: int = 1
    interleaved: bool = False  # whether the parts take turns. They are then copies of one matrix.


@dataclasses.dataclass(frozen=True)
class Way:
    """What the kernel that moves blocks knows about one axis."""

    cut: Cut
    part_map: BatchMap  # from a batch number to a part
    one_block: bool  # whether all of a tile's side comes from one block
