"""Corrects how Gluon kernels are compiled.

Reasons:

- jax-triton uses one number, `num_warps`, both to compile a kernel and to launch it. A warp-specialised kernel is
  compiled for its first warpgroup, but must be launched with all its warps, or CUDA refuses it. So jbs passes the
  total, and this backend compiles for one warpgroup.
- jax-triton runs plain Triton's passes, which reorder the instructions that a Gluon kernel has scheduled by hand.
  This backend runs Gluon's own passes.
- The programs of a cluster must be launched together but compiled singly. `ptx_rewrite` joins them.
- Triton 3.8 keeps the method `reinterpret` of shared memory private.
- Triton 3.9's compiler never releases Gluon's layout classes. Through their modules they keep its native types alive,
  and Python then ends with a page of "nanobind: leaked" messages. Emptying those modules at exit breaks the chain.

Delete the first two corrections when jax-triton launches with the compiled kernel's own number of warps and runs
Gluon's passes. A test fails once the number of warps no longer needs correcting. Delete the third together with the
cluster rewrites in `ptx_rewrite`, the fourth when jbs no longer supports Triton 3.8, and the last when a process that
compiled a Gluon kernel ends in silence without it.
"""

import sys
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend
from triton.experimental.gluon.language import shared_memory_descriptor


def add_reinterpret() -> None:
    if not hasattr(shared_memory_descriptor, "reinterpret"):
        shared_memory_descriptor.reinterpret = shared_memory_descriptor._reinterpret


def release_layouts() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("triton.experimental.gluon.language") and name.endswith(("._layouts", ".blackwell")):
            vars(module).clear()


class Backend(CUDABackend):
    def parse_options(self, options: Any) -> Any:
        return super().parse_options({**options, "num_warps": 4, "num_ctas": 1})

    def make_ttir(self, module: Any, *_: Any) -> Any:
        return module

    def make_ttgir(self, module: Any, metadata: Any, options: Any, capability: int) -> Any:
        return self.gluon_to_ttgir(module, metadata, options, capability)
