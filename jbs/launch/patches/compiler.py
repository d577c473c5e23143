"""Has jax-triton compile jbs's kernels with the patched backends. Other kernels in the process are left alone.

Reason: jax-triton 0.4.1 has no option that names a compiler backend, so this wraps its private `_compile_kernel`.
A test fails if that method's signature changes.

Delete when `packed_integers`, `gluon` and `ptx_rewrite` are all gone, or jax-triton takes a backend as an argument.
"""

import functools
from typing import Any

from jax_triton import triton_lib
from triton.backends.nvidia.compiler import CUDABackend
from triton.experimental.gluon import GluonJITFunction

from jbs.launch.patches import gluon, packed_integers, ptx_rewrite


class _TritonBackend(CUDABackend):
    def make_ptx(self, *args: Any) -> str:
        return packed_integers.unpack(super().make_ptx(*args))


class _GluonBackend(gluon.Backend):
    def make_ptx(self, *args: Any) -> str:
        return ptx_rewrite.rewrite(packed_integers.unpack(super().make_ptx(*args)))


@functools.cache
def install() -> None:
    original = triton_lib.TritonFunction._compile_kernel

    @functools.wraps(original)
    def compile_kernel(self: Any, spec: Any, target: Any, backend: Any, options: Any) -> Any:
        if self.fn.fn.__module__.startswith("jbs_kernels."):
            backend = (_GluonBackend if isinstance(self.fn, GluonJITFunction) else _TritonBackend)(target)
        return original(self, spec, target, backend, options)

    triton_lib.TritonFunction._compile_kernel = compile_kernel
