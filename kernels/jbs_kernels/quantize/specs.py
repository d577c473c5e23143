"""What the MX4 kernels know at compile time about their array."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Groups:
    """Dense rows, each cut into MX4 groups of which the last may be short."""

    count: int  # in all the rows
    size: int
    length: int  # of a row
    wide: bool  # whether offsets need 64 bits

    @property
    def in_a_row(self) -> int:
        return -(-self.length // self.size)
