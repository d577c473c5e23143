"""A PTX rewrite that splits each packed `16x2` integer instruction into two 16-bit ones.

Reason: LLVM packs arithmetic on two small indices into one such instruction. If an operand is a constant, ptxas 12.9
replaces it by 0, and the kernel reads the wrong matrix.

Delete when every ptxas that a supported JAX can use keeps those constants. The fault shows only on a GPU.
"""

import re

_PACKED = re.compile(r"\b(\w+\.[su]16)x2\s+(%\w+), (%?\w+), (%?\w+);")
_UNPACKED = (
    r"{ .reg .b16 half<4>; .reg .b32 both; mov.b32 both, \3; mov.b32 {half0, half1}, both; "
    r"mov.b32 both, \4; mov.b32 {half2, half3}, both; "
    r"\1 half0, half0, half2; \1 half1, half1, half3; mov.b32 \2, {half0, half1}; }"
)


def unpack(ptx: str) -> str:
    return _PACKED.sub(_UNPACKED, ptx) if "s16x2" in ptx or "u16x2" in ptx else ptx  # The search is slow.
