"""Packs and unpacks MX4. A group is `GROUP / 2` bytes of four-bit values, then one byte of exponent.

That odd length leaves groups unaligned. A thread reads a group as the aligned words that hold it, and shifts them.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import widen

# `unpacked` gives values that are too small by this factor. It is not in the scale, which could then overflow.
SHORTFALL = tl.constexpr(2.0**14)
RUNS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)
_SELECT = tl.constexpr("lop3.b32 $0, $1, $2, 0x80808080, 0xd8;")
_WIDEN = tl.constexpr("{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }")


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
    NUDGE: tl.constexpr,
) -> None:
    """Packs `block_groups` groups. `NUDGE`, or a group's noise, is added to the bits of its greatest magnitude."""
    groups = _groups(X, CONFIG)[:, None]
    offsets, is_inside = _elements(groups, X)
    bits = tl.load(x_ptr + offsets, mask=is_inside, other=0.0).to(tl.float32).to(tl.int32, bitcast=True)
    peak = tl.max(bits & 0x7FFFFFFF, 1, keep_dims=True)
    is_finite = peak < 0x7F800000
    if noise_ptr is not None:
        peak += tl.load(noise_ptr + groups, mask=groups < X.count, other=0)
    exponent = tl.minimum(tl.maximum(((peak + NUDGE) >> 23) - 2, 0), 252)

    # Near the least normal float32, a code is three of the float's own bits. Its lower half could round into them.
    # They must only move right: ptxas makes zero of a left shift of `tiny`.
    scale = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tiny = tl.minimum((bits & 0x7FFF0000).to(tl.float32, bitcast=True) * scale, 6.0) * 2.0**-126
    codes = ((tiny.to(tl.int32, bitcast=True) + 0x200000) >> 22) | ((bits >> 28) & 8)
    low, high = tl.split(codes.reshape(CONFIG.block_groups, X.size // 2, 2))

    # The stores share one address and, in whole tiles, have no mask: the integer units limit this kernel.
    out_ptr += tl.program_id(0).to(tl.int64) * (CONFIG.block_groups * (X.size // 2 + 1))
    out_ptr += tl.arange(0, CONFIG.block_groups)[:, None] * (X.size // 2 + 1)
    exists = (groups < X.count) | (X.count % CONFIG.block_groups == 0)
    pairs = tl.where(is_finite, low + high * 16, 0).to(tl.uint8)
    tl.store(out_ptr + tl.arange(0, X.size // 2)[None, :], pairs, mask=exists)
    tl.store(out_ptr + X.size // 2, tl.where(is_finite, exponent, 255).to(tl.uint8), mask=exists)


@triton.jit
def dequantize_kernel(packed_ptr: tl.tensor, out_ptr: tl.tensor, X: tl.constexpr, CONFIG: tl.constexpr) -> None:
    """Unpacks `CONFIG.block_groups` groups."""
    groups = _groups(X, CONFIG)
    source = packed_source(packed_ptr, widen(tl.program_id(0) * 0 + X.count, X) * (X.size // 2 + 1), True)
    values, scale = unpacked(load_group(source, groups * (X.size // 2 + 1), groups < X.count, X.size, True))
    offsets, is_inside = _elements(groups[:, None], X)
    restored = stacked(values) * SHORTFALL * scale[:, None] + 0.0  # Adding zero turns -0 into 0.
    if out_ptr.dtype.element_ty == tl.float16:  # Its largest values round to 2^16, just past its range.
        restored = tl.where(tl.abs(restored) == 65536.0, restored * (65504 / 65536), restored)
    tl.store(out_ptr + offsets, restored, mask=is_inside)


@triton.jit
def packed_source(packed_ptr: tl.tensor, length: tl.tensor, HAS_TAIL: tl.constexpr) -> tl.tuple:
    """A buffer of `length` bytes as words: their pointer, how many are whole, and the bytes after those."""
    tail = tl.zeros((), tl.uint32)
    if HAS_TAIL:
        for byte in tl.static_range(3):
            place = length // 4 * 4 + byte
            tail |= tl.load(packed_ptr + place, mask=place < length, other=0).to(tl.uint32) << (8 * byte)
    return packed_ptr.to(tl.pointer_type(tl.uint32)), length // 4, tail


@triton.jit
def load_group(
    source: tl.tuple, start: tl.tensor, mask: tl.tensor, GROUP: tl.constexpr, HAS_TAIL: tl.constexpr
) -> tl.tuple:
    """The words that hold the groups at the bytes `start`, and the bits to shift them by. Zeros where masked."""
    words_ptr, whole, tail = source
    first = start >> 2
    words: tl.tuple = ()
    for number in tl.static_range(GROUP // 8):
        words = words + (tl.load(words_ptr + first + number, mask=mask, other=0),)
    if HAS_TAIL:
        is_whole = first + GROUP // 8 < whole
        last = tl.load(words_ptr + first + GROUP // 8, mask=mask & is_whole, other=tl.where(mask, tail, 0))
    else:
        last = tl.load(words_ptr + first + GROUP // 8, mask=mask, other=0)
    return words + (last,), (start.to(tl.uint32) & 3) * 8


@triton.jit
def unpacked(group: tl.tuple) -> tl.tuple:
    """A float32 tensor for each element of the groups that `load_group` gave, and their scale. See `SHORTFALL`."""
    words, shift = group
    values: tl.tuple = ()
    for number in tl.static_range(len(words) - 1):
        word = (((words[number + 1].to(tl.uint64) << 32) | words[number].to(tl.uint64)) >> shift).to(tl.uint32)
        # As the sign and the bits from 9 to 11 of a float16, a code means its own value. Each byte is shaped so.
        even, odd = _with_signs(word << 1, word << 4), _with_signs(word >> 3, word)
        pairs = (_floats(even << 8), _floats(odd << 8), _floats(even), _floats(odd))
        for half in tl.static_range(2):
            values = values + (pairs[0][half], pairs[1][half], pairs[2][half], pairs[3][half])
    exponent = (words[len(words) - 1] >> shift) & 255
    scale = tl.where(exponent == 255, 0x7FC00000, tl.maximum(exponent << 23, 0x400000))
    return values, scale.to(tl.float32, bitcast=True)


@triton.jit
def stacked(values: tl.tuple) -> tl.tensor:
    """Up to 64 tensors `[N]` as the columns of one. Their number is a power of two."""
    ROWS: tl.constexpr = values[0].shape[0]
    COUNT: tl.constexpr = len(values)
    for _ in tl.static_range(6):
        if len(values) > 1:
            joined: tl.tuple = ()
            for number in tl.static_range(len(values) // 2):
                joined = joined + (tl.join(values[number], values[number + len(values) // 2]),)
            values = joined
    return values[0].reshape(ROWS, COUNT)


@triton.jit
def _with_signs(word: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Takes each byte's top bit from `signs`. The compiler would spend two instructions on it."""
    if RUNS_PTX:
        result = tl.inline_asm_elementwise(_SELECT, "=r,r,r", [word, signs], tl.uint32, True, 1)
    else:
        result = (word & 0x7F7F7F7F) | (signs & 0x80808080)
    return result


@triton.jit
def _floats(word: tl.tensor) -> tl.tuple:
    """The codes in the top byte of each half, as float32. The compiler would mask the halves one by one."""
    word &= 0x8E008E00
    if RUNS_PTX:
        low, high = tl.inline_asm_elementwise(_WIDEN, "=f,=f,r", [word], (tl.float32, tl.float32), True, 1)
    else:
        low = word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        high = (word >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def _groups(X: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    return widen(tl.program_id(0), X) * CONFIG.block_groups + tl.arange(0, CONFIG.block_groups)


@triton.jit
def _elements(groups: tl.tensor, X: tl.constexpr) -> tl.tuple:
    """The offsets of the elements of `[N, 1]` groups, and which of them are no padding."""
    within = tl.arange(0, X.size)[None, :]
    if X.length % X.size == 0:
        offsets = groups * X.size + within
        is_inside = groups < X.count
    else:
        columns = groups % X.in_a_row * X.size + within
        offsets = groups // X.in_a_row * X.length + columns
        is_inside = (groups < X.count) & (columns < X.length)
    return offsets, is_inside
