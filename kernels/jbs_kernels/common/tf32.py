"""Rounds float32 operands to the nearest TF32 value.

The tensor cores would otherwise truncate the last 13 bits, which biases every product towards zero.
"""

import triton
import triton.language as tl


@triton.jit
def round_to_tf32(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Rounds an operand of `tl.dot` if its `input_precision` is "tf32", with ties away from zero.

    Half a unit in the last place is added in floating point and not to the bits, so that NaN stays NaN.
    """
    if PRECISION == "tf32":
        power_of_two = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
        raised = tl.fma(power_of_two, 2.0**-11, x)
        x = (raised.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)
    return x


@triton.jit
def round_to_tf32_even(x: tl.tensor) -> tl.tensor:
    """Rounds with ties to even, as TMA does, which is slower than `round_to_tf32`.

    Attention needs this because all its kernels must see the same value for a token, whether or not they use TMA.
    """
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits + ((bits >> 13 & 1) + 0xFFF)) & -(1 << 13)
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
