"""The compile-time descriptions that these kernels take beside attention's `Call`."""

import dataclasses

from jbs_kernels.attention.specs import TokenArray
from jbs_kernels.common.specs import BatchMap


@dataclasses.dataclass(frozen=True)
class Selections:
    """Describes the selections, of which one launch serves a chunk.

    A pair is one slot of one selection, and pairs are numbered within their chunk.
    """

    total: int
    chunk: int
    slots: int  # of each selection
    block: int  # the keys in a slot
    num_blocks: int  # in each matrix. It also marks an unused slot.
    matrices: int  # batch entries times key heads
    scale: BatchMap | None  # of a traced scale, which is in `Inputs.score`
    slice_pairs: int = 0  # the pairs of the inverted selection that one program takes
    width: int = 0  # of a key's gradient and its value's, side by side

    @property
    def pairs(self) -> int:
        return self.chunk * self.slots

    @property
    def slices(self) -> int:
        return -(-self.pairs // self.slice_pairs)

    @property
    def all_blocks(self) -> int:
        """The blocks of all the matrices. In the inverted selection, it marks an unused slot."""
        return self.matrices * self.num_blocks


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Describes a chunk of the scores by which keys are chosen."""

    summaries: TokenArray  # the rows that are scored
    stride: int  # the keys from one of those to the next
    span: int  # the keys that each stands for
    tokens: int  # in the chunk
    weights: BatchMap | None
    lse: BatchMap | None
    scale: BatchMap | None  # as in `Selections`. Only weights below `lse` need it.
    relu: bool
