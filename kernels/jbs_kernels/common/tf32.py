"""Rounds float32 operands to TF32. The tensor cores would cut off their last 13 bits, which shrinks every product."""

import triton
import triton.language as tl


@triton.jit
def round_to_tf32(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """An operand for a `tl.dot` of that `input_precision`. Half a step is added as a float, so NaN stays NaN."""
    if PRECISION == "tf32":
        power_of_two = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
        raised = tl.fma(power_of_two, 2.0**-11, x)
        x = (raised.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)
    return x


@triton.jit
def round_to_tf32_even(x: tl.tensor) -> tl.tensor:
    """Slower, but breaks ties as TMA does. Attention's kernels must agree on a token, however each of them loads it."""
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits + ((bits >> 13 & 1) + 0xFFF)) & -(1 << 13)
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
