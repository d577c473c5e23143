"""Corrects how jax-triton 0.4.1 compiles jbs's Gluon kernels. Other kernels in the process are left alone.

jax-triton uses one number, `num_warps`, both to compile a kernel and to launch it. A warp-specialised kernel is
compiled for its first warpgroup, and must be launched with all its warps, or CUDA refuses it. So jbs passes the
total, and the backend below compiles for one warpgroup. It also runs Gluon's own passes, where jax-triton
would run those for plain Triton, which reorder what a Gluon kernel has put in order. Likewise a cluster's
programs are launched together but compiled singly, and `amend` supplies the instructions that join them.
"""

from typing import Any

from jbs.backends.gpu import compiler
from jbs_kernels.hopper.amendments import amend


class _GluonBackend(compiler.Backend):
    def parse_options(self, options: Any) -> Any:
        return super().parse_options({**options, "num_warps": 4, "num_ctas": 1})

    def make_ttir(self, module: Any, *_: Any) -> Any:
        return module

    def make_ttgir(self, module: Any, metadata: Any, options: Any, capability: int) -> Any:
        return self.gluon_to_ttgir(module, metadata, options, capability)

    def make_ptx(self, *args: Any) -> str:
        return amend(super().make_ptx(*args))


def install() -> None:
    compiler.install("jbs_kernels.hopper", _GluonBackend)
