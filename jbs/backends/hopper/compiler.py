"""Corrects how jax-triton 0.4.1 compiles jbs's Gluon kernels. Other kernels in the process are left alone.

jax-triton uses one number, `num_warps`, both to compile a kernel and to launch it. A warp-specialised kernel is
compiled for its first warpgroup, and must be launched with all its warps, or CUDA refuses it. So jbs passes the
total, and the backend below compiles for one warpgroup. It also runs Gluon's own passes, where jax-triton
would run those for plain Triton, which reorder what a Gluon kernel has put in order. Likewise a cluster's
programs are launched together but compiled singly, and `amend` supplies the instructions that join them.

`tests/test_hopper_compile.py` fails if jax-triton changes the method that is wrapped here.
"""

import functools
from typing import Any

from jax_triton import triton_lib
from triton.backends.nvidia.compiler import CUDABackend

from jbs_kernels.hopper.amendments import amend


class _GluonBackend(CUDABackend):
    def parse_options(self, options: Any) -> Any:
        return super().parse_options({**options, "num_warps": 4, "num_ctas": 1})

    def make_ttir(self, module: Any, *_: Any) -> Any:
        return module

    def make_ttgir(self, module: Any, metadata: Any, options: Any, capability: int) -> Any:
        return self.gluon_to_ttgir(module, metadata, options, capability)

    def make_ptx(self, *args: Any) -> str:
        return amend(super().make_ptx(*args))


@functools.cache
def install() -> None:
    original = triton_lib.TritonFunction._compile_kernel

    @functools.wraps(original)
    def compile_kernel(self: Any, spec: Any, target: Any, backend: Any, options: Any) -> Any:
        is_ours = self.fn.fn.__module__.startswith("jbs_kernels.hopper.")
        return original(self, spec, target, _GluonBackend(target) if is_ours else backend, options)

    triton_lib.TritonFunction._compile_kernel = compile_kernel
