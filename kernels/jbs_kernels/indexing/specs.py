"""What the gather and scatter kernels know at compile time about the indexed axis."""

import dataclasses

from jbs_kernels.common.specs import BatchMap


@dataclasses.dataclass(frozen=True)
class Aim:
    """Where an index points: along the rows of the matrix aimed at, or across a batch of them."""

    size: int  # of the axis
    across_batch: bool
    # To the first matrix along the axis, and from there to the next: for the data, and for the tables.
    data_map: BatchMap
    data_stride: int
    table_map: BatchMap
    table_stride: int
