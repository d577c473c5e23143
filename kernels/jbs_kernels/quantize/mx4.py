"""MX4 quantisation and dequantisation: groups of 4-bit E2M1 floats that share an 8-bit exponent.

A group is stored as `GROUP / 2` bytes of 4-bit codes, followed by one byte of exponent. That odd length leaves groups
unaligned, so a thread loads the aligned 32-bit words that contain its group, and shifts them into position.
"""

import triton
import triton.language as tl

from jbs_kernels.common.access import widen

# `unpack_group` returns values that are too small by this factor, so its callers multiply by it. Folding it into the
# group's scale could overflow.
UNPACK_FACTOR = tl.constexpr(2.0**14)
RUNS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)
_SELECT_SIGNS_PTX = tl.constexpr("lop3.b32 $0, $1, $2, 0x80808080, 0xd8;")
_F16X2_TO_F32_PTX = tl.constexpr("{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }")


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    out_ptr: tl.tensor,
    X: tl.constexpr,
    CONFIG: tl.constexpr,
    ROUNDING_BIAS: tl.constexpr,
) -> None:
    """Quantises a `[block_groups, X.size]` tile, which has one group in each row.

    The shared exponent comes from the float32 bits of the group's absolute maximum. `ROUNDING_BIAS`, and the group's
    noise if there is any, are added to those bits first, which selects the rounding mode.
    """
    groups = _group_indices(X, CONFIG)[:, None]
    offsets, is_inside = _element_offsets(groups, X)
    bits = tl.load(x_ptr + offsets, mask=is_inside, other=0.0).to(tl.float32).to(tl.int32, bitcast=True)
    amax = tl.max(bits & 0x7FFFFFFF, 1, keep_dims=True)
    is_finite = amax < 0x7F800000
    if noise_ptr is not None:
        amax += tl.load(noise_ptr + groups, mask=groups < X.count, other=0)
    exponent = tl.minimum(tl.maximum(((amax + ROUNDING_BIAS) >> 23) - 2, 0), 252)

    # Once a value is scaled down to near the smallest normal float32, its E2M1 magnitude is three of the float's own
    # bits. The low 16 bits are cleared first, because they could round up into those three.
    # Only shift `tiny` to the right: ptxas compiles a left shift of it to zero.
    scale = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tiny = tl.minimum((bits & 0x7FFF0000).to(tl.float32, bitcast=True) * scale, 6.0) * 2.0**-126
    codes = ((tiny.to(tl.int32, bitcast=True) + 0x200000) >> 22) | ((bits >> 28) & 8)
    low, high = tl.split(codes.reshape(CONFIG.block_groups, X.size // 2, 2))

    # Integer throughput limits this kernel, so the stores share one address and need no mask if all tiles are full.
    out_ptr += tl.program_id(0).to(tl.int64) * (CONFIG.block_groups * (X.size // 2 + 1))
    out_ptr += tl.arange(0, CONFIG.block_groups)[:, None] * (X.size // 2 + 1)
    exists = (groups < X.count) | (X.count % CONFIG.block_groups == 0)
    pairs = tl.where(is_finite, low + high * 16, 0).to(tl.uint8)
    tl.store(out_ptr + tl.arange(0, X.size // 2)[None, :], pairs, mask=exists)
    tl.store(out_ptr + X.size // 2, tl.where(is_finite, exponent, 255).to(tl.uint8), mask=exists)


@triton.jit
def dequantize_kernel(packed_ptr: tl.tensor, out_ptr: tl.tensor, X: tl.constexpr, CONFIG: tl.constexpr) -> None:
    """Dequantises `CONFIG.block_groups` groups, one in each thread."""
    groups = _group_indices(X, CONFIG)
    source = as_words(packed_ptr, widen(tl.program_id(0) * 0 + X.count, X) * (X.size // 2 + 1), True)
    values, scale = unpack_group(load_group(source, groups * (X.size // 2 + 1), groups < X.count, X.size, True))
    offsets, is_inside = _element_offsets(groups[:, None], X)
    restored = stack_columns(values) * UNPACK_FACTOR * scale[:, None] + 0.0  # Adding zero turns -0 into 0.
    if out_ptr.dtype.element_ty == tl.float16:  # The largest float16 values quantise to 2^16, which would overflow.
        restored = tl.where(tl.abs(restored) == 65536.0, restored * (65504 / 65536), restored)
    tl.store(out_ptr + offsets, restored, mask=is_inside)


@triton.jit
def as_words(packed_ptr: tl.tensor, length: tl.tensor, HAS_TAIL: tl.constexpr) -> tl.tuple:
    """Views `length` bytes as 32-bit words.

    Returns the word pointer, the number of whole words, and the bytes after those, packed into one tail word.
    """
    tail = tl.zeros((), tl.uint32)
    if HAS_TAIL:
        for byte in tl.static_range(3):
            offset = length // 4 * 4 + byte
            tail |= tl.load(packed_ptr + offset, mask=offset < length, other=0).to(tl.uint32) << (8 * byte)
    return packed_ptr.to(tl.pointer_type(tl.uint32)), length // 4, tail


@triton.jit
def load_group(
    source: tl.tuple, start: tl.tensor, mask: tl.tensor, GROUP: tl.constexpr, HAS_TAIL: tl.constexpr
) -> tl.tuple:
    """Loads the words that contain the groups at the byte offsets `start`, from the result of `as_words`.

    Returns the words, which are zero where masked, and the right shift in bits that aligns each group.
    """
    words_ptr, whole_words, tail = source
    first = start >> 2
    words: tl.tuple = ()
    for index in tl.static_range(GROUP // 8):
        words = words + (tl.load(words_ptr + first + index, mask=mask, other=0),)
    if HAS_TAIL:
        is_whole = first + GROUP // 8 < whole_words
        last = tl.load(words_ptr + first + GROUP // 8, mask=mask & is_whole, other=tl.where(mask, tail, 0))
    else:
        last = tl.load(words_ptr + first + GROUP // 8, mask=mask, other=0)
    return words + (last,), (start.to(tl.uint32) & 3) * 8


@triton.jit
def unpack_group(group: tl.tuple) -> tl.tuple:
    """Decodes the result of `load_group` into one float32 tensor for each element of a group, and the scales.

    An element's true value is `value * UNPACK_FACTOR * scale`.
    """
    words, shift = group
    values: tl.tuple = ()
    for index in tl.static_range(len(words) - 1):
        word = (((words[index + 1].to(tl.uint64) << 32) | words[index].to(tl.uint64)) >> shift).to(tl.uint32)
        # A code placed in the sign bit and bits 9 to 11 of a float16 reads as its value over `UNPACK_FACTOR`. So each
        # byte is arranged as the high byte of such a float16.
        even, odd = _with_signs(word << 1, word << 4), _with_signs(word >> 3, word)
        pairs = (
            _codes_to_float32(even << 8),
            _codes_to_float32(odd << 8),
            _codes_to_float32(even),
            _codes_to_float32(odd),
        )
        for half in tl.static_range(2):
            values = values + (pairs[0][half], pairs[1][half], pairs[2][half], pairs[3][half])
    exponent = (words[len(words) - 1] >> shift) & 255
    scale = tl.where(exponent == 255, 0x7FC00000, tl.maximum(exponent << 23, 0x400000))
    return values, scale.to(tl.float32, bitcast=True)


@triton.jit
def stack_columns(values: tl.tuple) -> tl.tensor:
    """Stacks tensors of shape `[N]` as the columns of one tensor. Their number is a power of two, at most 64."""
    ROWS: tl.constexpr = values[0].shape[0]
    COUNT: tl.constexpr = len(values)
    for _ in tl.static_range(6):
        if len(values) > 1:
            joined: tl.tuple = ()
            for index in tl.static_range(len(values) // 2):
                joined = joined + (tl.join(values[index], values[index + len(values) // 2]),)
            values = joined
    return values[0].reshape(ROWS, COUNT)


@triton.jit
def _with_signs(word: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Replaces each byte's top bit by that of `signs`. One `lop3` does it, where the compiler would emit two."""
    if RUNS_PTX:
        result = tl.inline_asm_elementwise(_SELECT_SIGNS_PTX, "=r,r,r", [word, signs], tl.uint32, True, 1)
    else:
        result = (word & 0x7F7F7F7F) | (signs & 0x80808080)
    return result


@triton.jit
def _codes_to_float32(word: tl.tensor) -> tl.tuple:
    """Converts the codes in the high byte of each 16-bit half of `word` to two float32 values.

    This uses inline PTX because the compiler would mask each half separately.
    """
    word &= 0x8E008E00
    if RUNS_PTX:
        low, high = tl.inline_asm_elementwise(_F16X2_TO_F32_PTX, "=f,=f,r", [word], (tl.float32, tl.float32), True, 1)
    else:
        low = word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        high = (word >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def _group_indices(X: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    return widen(tl.program_id(0), X) * CONFIG.block_groups + tl.arange(0, CONFIG.block_groups)


@triton.jit
def _element_offsets(groups: tl.tensor, X: tl.constexpr) -> tl.tuple:
    """Returns the offsets of the elements of `[N, 1]` groups, and a mask that is false for padding."""
    in_group = tl.arange(0, X.size)[None, :]
    if X.length % X.size == 0:
        offsets = groups * X.size + in_group
        is_inside = groups < X.count
    else:
        columns = groups % X.per_row * X.size + in_group
        offsets = groups // X.per_row * X.length + columns
        is_inside = (groups < X.count) & (columns < X.length)
    return offsets, is_inside
