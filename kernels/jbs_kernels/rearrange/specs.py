"""What `rearrange_kernel` knows at compile time about the rows and the columns."""

import dataclasses

from jbs_kernels.common.specs import BatchMap


@dataclasses.dataclass(frozen=True)
class Partition:
    """How the rows, or the columns, of a whole matrix are divided among its parts."""

    length: int  # the rows or columns in one part
    parts: int = 1
    interleaved: bool = False  # whether the parts alternate, as in `repeat`. They are then copies of one matrix.


@dataclasses.dataclass(frozen=True)
class AxisSpec:
    """What the kernel knows about one axis of the matrices: their rows or their columns."""

    partition: Partition
    part_map: BatchMap  # from a batch index to the index of a part
    one_block: bool  # whether a tile reads from only one source block along this axis
