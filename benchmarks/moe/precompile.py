"""Fills QuACK's disk cache with every Hopper kernel that its autotuner tries for SonicMoE's layer, on all cores.

It needs no GPU, so `QUACK_CACHE_DIR=folder python -m benchmarks.moe.precompile` can fill a cache for another machine.
That machine needs the same versions of Python and the peers, and this CPU's vector instructions, which the kernels'
host code uses. The layer runs on the CPU, and no kernel is launched. Without `cloudpickle`, QuACK compiles the
kernels that have an activation one after another.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks.moe.workloads import EXPERTS, HIDDEN, WIDTH

_TOKENS = 256  # Their number does not change a kernel's code.
_OTHER_KERNELS = ("_topk_softmax_fwd", "_topk_softmax_bwd", "_router_forward", "_token_broadcast_backward")


class _Submitted(Exception):
    """Ends a call of a GEMM."""


def _submit_candidates(tuner: Any, *args: Any, **options: Any) -> None:
    """Stands in for a call of QuACK's autotuner. A kernel that is in the cache fails when it asks for the GPU."""
    from quack.cache import CompilePending

    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    for config in tuner.prune_configs(options):
        with contextlib.suppress(CompilePending, Exception):
            tuner.fn(*args, **options, **config.all_kwargs())
    raise _Submitted


def _without_result(product: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        with contextlib.suppress(_Submitted):
            product(*args, **options)
        return None, None, 0  # Only the last result of `gemm_dgated` is read.

    return call


def _zero_metadata(_experts: Any, _count: int, *metadata: Any) -> None:
    for array in metadata:
        array.zero_()


def main() -> None:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "QUACK_ARCH": "90", "CUTE_DSL_ARCH": "sm_90a"}  # Imports read these.
    os.environ.setdefault("QUACK_COMPILE_WORKERS", str(len(os.sched_getaffinity(0))))
    import torch
    from quack.autotuner import Autotuner
    from quack.cache import async_compile

    from benchmarks.moe.with_torch import calls, wrap_products

    shapes = (_TOKENS, WIDTH), (EXPERTS, WIDTH), (EXPERTS, 2 * HIDDEN, WIDTH), (EXPERTS, WIDTH, HIDDEN)
    operands = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    stubs = dict.fromkeys(_OTHER_KERNELS, mock.DEFAULT) | {"TC_topk_router_metadata_triton": _zero_metadata}
    wrap_products(_without_result)
    with (
        mock.patch.multiple("sonicmoe.functional", **stubs),
        mock.patch.object(Autotuner, "__call__", _submit_candidates),
        async_compile.pool_scope() as pool,
    ):
        for call in calls(operands, torch.empty_like(operands[0])):
            call()
        async_compile.get_shared_executor().shutdown()
        print(f"QuACK's kernels: {pool.stats()}")


if __name__ == "__main__":
    main()
