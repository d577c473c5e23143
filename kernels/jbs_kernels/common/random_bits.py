"""Counter-based random bits and stochastic rounding. `jbs.ops.common.random_bits` draws the same bits in JAX."""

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
    """Rounds float32 `values` to a 16-bit `DTYPE`, up or down at random, so that the rounding is unbiased.

    The values must be results of arithmetic, so that any NaN among them is the GPU's own. Each row's seed is a full
    hash of the step count and the row. A single multiplication then spreads it over the columns, because an optimizer
    step has few instructions to spare.
    """
    DROPPED_BITS: tl.constexpr = 23 - DTYPE.fp_mantissa_width
    shifted = values
    # float16's subnormals have the same spacing as its smallest normal numbers, so they are shifted into that range.
    if DTYPE.is_fp16():
        shift = tl.where(tl.abs(values) < 2.0**-14, tl.where(values < 0, -(2.0**-14), 2.0**-14), 0.0)
        shifted += shift
    bits = shifted.to(tl.uint32, bitcast=True)
    seeds = murmur_mix(murmur_mix(steps.to(tl.uint32) + 1) + rows.to(tl.uint32))
    multipliers = (2 * columns + 1).to(tl.uint32) * 0x9E3779B1
    # A GPU's NaN is 0x7FFFFFFF, which the noise would carry into the sign.
    bits = tl.minimum(bits.to(tl.int32), 0x7FFF0000).to(tl.uint32) + (
        (bits ^ seeds) * multipliers >> (32 - DROPPED_BITS)
    )
    if DTYPE.is_fp16():
        result = ((bits >> DROPPED_BITS << DROPPED_BITS).to(tl.float32, bitcast=True) - shift).to(DTYPE)
    else:
        result = (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return result
