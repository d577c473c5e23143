"""Sets of up to 64 blocks, held as the bits of an integer. SpGEMM intersects block rows with them."""

import triton
import triton.language as tl

# The blocks of two lines are matched this many at a time, one for each bit of an integer.
WINDOW = tl.constexpr(64)


@triton.jit
def lowest_bit(bits: tl.tensor) -> tl.tensor:
    """The position of the lowest set bit, or 0 if there is none: the exponent of that bit as a float."""
    exponent = (bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
    return tl.maximum(exponent - 127, 0)


@triton.jit
def popcount(bits: tl.tensor) -> tl.tensor:
    """How many bits are set, by sums of ever wider fields."""
    bits -= bits >> 1 & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333)
    return (((bits + (bits >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56).to(tl.int32)
