"""What the gather and scatter kernels know at compile time about the indexed axis."""

import dataclasses

from jbs_kernels.common.specs import BatchMap


@dataclasses.dataclass(frozen=True)
class IndexedAxis:
    """The axis that the indices select along: the columns of a matrix, or a batch axis."""

    size: int  # the length of the axis
    across_batch: bool
    # Each map takes a batch index to the first matrix along the axis, and each stride steps to the next matrix. One
    # pair is for the blocks, and the other for the layout's block CSR indices, which may broadcast differently.
    data_map: BatchMap
    data_stride: int
    table_map: BatchMap
    table_stride: int
