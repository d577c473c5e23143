"""What the kernels for logits know at compile time about their array."""

import dataclasses

from jbs_kernels.common.specs import BatchMap


@dataclasses.dataclass(frozen=True)
class Rows:
    """Dense rows that lie end to end, so that each may begin anywhere within a wide load."""

    count: int
    length: int
    data_map: BatchMap  # from the number of a row to the row of logits that it reads
    wide: bool  # whether offsets need 64 bits
    vector: int  # the entries of one aligned load

    @property
    def has_ends(self) -> bool:
        """Whether a row can have entries before its first whole vector, or after its last."""
        return self.length % self.vector != 0
