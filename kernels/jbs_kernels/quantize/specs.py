"""The compile-time spec of the array that the MX4 kernels quantise or dequantise."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Groups:
    """Dense rows, each divided into MX4 groups. The last group of a row may be partial."""

    count: int  # in all the rows
    size: int  # the elements in a group
    length: int  # of a row
    wide: bool  # whether offsets need 64 bits

    @property
    def per_row(self) -> int:
        return -(-self.length // self.size)
