"""Random bits from counters, and stochastic rounding. The xla backend draws the same bits."""

import triton
import triton.language as tl


@triton.jit
def murmur_mix(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def rounded_stochastically(
    values: tl.tensor, DTYPE: tl.constexpr, steps: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """float32 results of arithmetic in a 16-bit `DTYPE`, each rounded up or down so that its mean is exact.

    A row's seed is a full hash. One product spreads it over the columns, as a step has few instructions to spare.
    """
    DROPPED: tl.constexpr = 23 - DTYPE.fp_mantissa_width
    shifted = values
    if DTYPE.is_fp16():  # Below its least normal number, its values are as far apart as just above it.
        shift = tl.where(tl.abs(values) < 2.0**-14, tl.where(values < 0, -(2.0**-14), 2.0**-14), 0.0)
        shifted += shift
    bits = shifted.to(tl.uint32, bitcast=True)
    seeds = murmur_mix(murmur_mix(steps.to(tl.uint32) + 1) + rows.to(tl.uint32))
    odd = (2 * columns + 1).to(tl.uint32) * 0x9E3779B1
    # A GPU's NaN is 0x7FFFFFFF, which the noise would carry into the sign.
    bits = tl.minimum(bits.to(tl.int32), 0x7FFF0000).to(tl.uint32) + ((bits ^ seeds) * odd >> (32 - DROPPED))
    if DTYPE.is_fp16():
        result = ((bits >> DROPPED << DROPPED).to(tl.float32, bitcast=True) - shift).to(DTYPE)
    else:
        result = (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return result
