"""Sets of up to 64 blocks, held as the bits of an integer. SpGEMM intersects block rows with them."""

import triton
import triton.language as tl

# Two block rows are intersected in windows of this many blocks, one for each bit of an int64.
WINDOW = tl.constexpr(64)


@triton.jit
def lowest_bit(bits: tl.tensor) -> tl.tensor:
    """The position of the lowest set bit, or 0 if there is none. It is read from that bit's exponent as a float."""
    exponent = (bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
    return tl.maximum(exponent - 127, 0)


@triton.jit
def popcount(bits: tl.tensor) -> tl.tensor:
    """Counts the set bits by summing ever wider bit fields."""
    bits -= bits >> 1 & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333)
    return (((bits + (bits >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56).to(tl.int32)
