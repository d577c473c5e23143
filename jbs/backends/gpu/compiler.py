"""Steers jbs's kernels past a fault of the assembler. Other kernels in the process are left alone.

LLVM packs arithmetic on two small indices into one `16x2` instruction. Given a constant for an operand, ptxas 12.9
puts 0 in its place, and the kernel reads the wrong matrix. So each such instruction is split in two.

`tests/test_hopper_compile.py` fails if jax-triton changes the method that is wrapped here.
"""

import functools
import re
from typing import Any

from jax_triton import triton_lib
from triton.backends.nvidia.compiler import CUDABackend

_PACKED = re.compile(r"\b(\w+\.[su]16)x2\s+(%\w+), (%?\w+), (%?\w+);")
_UNPACKED = (
    r"{ .reg .b16 half<4>; .reg .b32 both; mov.b32 both, \3; mov.b32 {half0, half1}, both; "
    r"mov.b32 both, \4; mov.b32 {half2, half3}, both; "
    r"\1 half0, half0, half2; \1 half1, half1, half3; mov.b32 \2, {half0, half1}; }"
)


class Backend(CUDABackend):
    def make_ptx(self, *args: Any) -> str:
        return _PACKED.sub(_UNPACKED, super().make_ptx(*args))


@functools.cache
def install(package: str = "jbs_kernels", kind: type[Backend] = Backend) -> None:
    """Has the kernels of a package compiled by that kind of backend, or by a subclass that is installed for them."""
    original = triton_lib.TritonFunction._compile_kernel

    @functools.wraps(original)
    def compile_kernel(self: Any, spec: Any, target: Any, backend: Any, options: Any) -> Any:
        is_replaced = self.fn.fn.__module__.startswith(f"{package}.") and not isinstance(backend, kind)
        return original(self, spec, target, kind(target) if is_replaced else backend, options)

    triton_lib.TritonFunction._compile_kernel = compile_kernel
