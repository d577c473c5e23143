"""The compile-time spec of the logits that the online softmax kernels read."""

import dataclasses

from jbs_kernels.common.specs import BatchMap


@dataclasses.dataclass(frozen=True)
class Rows:
    """Contiguous dense rows with no padding between them, so a row need not begin on a vector boundary."""

    count: int
    length: int
    data_map: BatchMap  # from an output row's index to the row of logits that it reads
    wide: bool  # whether offsets need 64 bits
    vector: int  # the elements in one aligned vector load

    @property
    def has_edges(self) -> bool:
        """Whether a row can have elements before its first whole aligned vector, or after its last."""
        return self.length % self.vector != 0
