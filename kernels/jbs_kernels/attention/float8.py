"""Reads float8 pages. Decoding from them is bound by instructions, so it takes the fewest that it can.

- With 16-bit queries the products are in float16, to which one instruction converts two entries.
- A GPU transposes only 16-bit entries as it reads shared memory. So the values are loaded in pairs, and each chunk of
  them becomes two: its even columns and its odd ones.
"""

import triton
import triton.language as tl

from jbs_kernels.attention.tiles import gather_tokens


@triton.jit
def gather(
    pool_ptr: tl.tensor,
    X: tl.constexpr,
    batch_head: tl.tensor,
    rows: tl.tensor,
    DTYPE: tl.constexpr,
    PAGING: tl.constexpr,
) -> tl.tuple:
    chunks: tl.tuple = ()
    if X.in_pairs:
        pairs = gather_tokens(pool_ptr.to(tl.pointer_type(tl.uint16)), X.pairs, batch_head, rows)
        for chunk in tl.static_range(len(pairs)):
            chunks = chunks + _decoded_pairs(pairs[chunk], PAGING)
    else:
        entries = gather_tokens(pool_ptr.to(tl.pointer_type(tl.uint8)), X, batch_head, rows)
        chunks = [_decoded(bits, PAGING) for bits in entries]
    return [half.to(DTYPE) for half in chunks]


@triton.jit
def _decoded_pairs(pairs: tl.tensor, PAGING: tl.constexpr) -> tl.tuple:
    """Triton would take the bytes apart one by one."""
    if PAGING.float8 == "float8_e4m3fn" and PAGING.converts_float8:
        PTX: tl.constexpr = """{ .reg .b32 both; .reg .b16 even, odd;
            prmt.b32 both, $2, 0, 0x3120; mov.b32 {even, odd}, both;
            cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"""
        even, odd = tl.inline_asm_elementwise(PTX, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)
    else:
        even, odd = _decoded(pairs.to(tl.uint8), PAGING), _decoded((pairs >> 8).to(tl.uint8), PAGING)
    return even, odd


@triton.jit
def _decoded(bits: tl.tensor, PAGING: tl.constexpr) -> tl.tensor:
    if PAGING.float8 == "float8_e5m2":
        half = (bits.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif PAGING.converts_float8:
        half = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = bits.to(tl.int32)
        moved = tl.where(wide & 0x7F == 0x7F, 0x7FFF, (wide & 0x7F) << 7 | (wide & 0x80) << 8)
        half = moved.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return half


@triton.jit
def interleaved(acc: tl.tuple) -> tl.tuple:
    """Joins the sums of the even and of the odd columns."""
    chunks: tl.tuple = ()
    for chunk in tl.static_range(0, len(acc), 2):
        chunks = chunks + (tl.interleave(acc[chunk], acc[chunk + 1]),)
    return chunks


@triton.jit
def as_float16(q: tl.tuple) -> tl.tuple:
    """Splits bfloat16 queries into float16 chunks and a power of two for each row, which keeps them in range."""
    largest = tl.max(tl.abs(q[0].to(tl.float32)), 1)
    for chunk in tl.static_range(1, len(q)):
        largest = tl.maximum(largest, tl.max(tl.abs(q[chunk].to(tl.float32)), 1))
    # The exponent field of a factor that brings the largest entry to between 2^14 and 2^15, and then of its inverse.
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1)[:, None]
    inverse = (254 - exponent << 23).to(tl.float32, bitcast=True)
    return [(x.to(tl.float32) * inverse).to(tl.float16) for x in q], (exponent << 23).to(tl.float32, bitcast=True)
