"""Times the kernels of fla's selected branch of NSA."""

import dataclasses
import functools
import importlib.metadata
import multiprocessing
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.attention.workloads import PASSES
from benchmarks.harness import timing
from benchmarks.harness.jobs import sized
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import Tensors, normal, on_device, relative_error, wait
from benchmarks.selected import reference
from benchmarks.selected.workloads import FLA, NSA, WORKLOADS, Workload

_MOST_CONFIGURATIONS = sized(16, 1)  # that one of fla's kernels is autotuned over

type Found = tuple[dict[str, str], list[timing.Contender]]


def to_numpy(x: torch.Tensor) -> np.ndarray:
    return x.detach().float().cpu().numpy()


def calls(work: Workload, arrays: Tensors, indices: torch.Tensor) -> list[timing.Call]:
    """Each of `PASSES`. `parallel_nsa` would also pool the keys and values, which this branch does not read."""
    from fla.ops.nsa.parallel import ParallelNSAFunction

    qkv = [x.detach().requires_grad_() for x in arrays[:3]]

    def attend() -> torch.Tensor:
        return ParallelNSAFunction.apply(*qkv, indices, work.count, work.block, work.size**-0.5, None)

    return [torch.no_grad()(lambda: [attend()]), lambda: torch.autograd.grad(attend(), qkv, arrays[3])]


def _without_launch(run: Callable[..., Any]) -> Callable[..., Any]:
    """Launching a kernel that spills its registers would reserve gigabytes."""
    return lambda *args, **options: run(*args, **options | {"warmup": True})


def compile_configuration(number: int) -> None:
    """Leaves one configuration of each kernel in Triton's disk cache. The length does not change a kernel's code."""
    from fla.ops.nsa import parallel

    for name in ("fwd_kernel", "bwd_kernel_dq", "bwd_kernel_dkv"):
        autotuner = getattr(parallel, f"parallel_nsa_{name}").fn
        autotuner.configs = [autotuner.configs[number % len(autotuner.configs)]]
        autotuner.fn.run = _without_launch(autotuner.fn.run)
    work = dataclasses.replace(WORKLOADS[NSA], length=1024)
    indices = on_device(np.tile(np.arange(work.count, dtype=np.int32), (1, work.length, work.key_heads, 1)))
    wait(calls(work, [normal(*shape) for shape in work.shapes], indices)[1]())


def autotuned(indices_path: str) -> Found:
    """The first call of each pass autotunes its kernels."""
    work, contenders = WORKLOADS[NSA], []
    arrays, indices = [normal(*shape) for shape in work.shapes], on_device(np.load(indices_path))
    expected = reference.attention(work, arrays, indices, to_numpy)
    for step, call, wanted in zip(PASSES, calls(work, arrays, indices), expected, strict=True):
        found = reference.checked_part(work, call(), to_numpy)
        error = relative_error([*map(torch.tensor, found)], [*map(torch.tensor, wanted)], lambda x: x)
        label = Record(f"{NSA}, {step}", FLA, error=error)
        contenders.append(timing.Contender(label, functools.partial(timing.batch, call, wait)))
    return {FLA: importlib.metadata.version("fla-core")}, contenders


def fla(indices_path: str) -> Callable[[], Found]:
    """Runs as a `Guest` of the job that times jbs. The autotuner would compile one configuration after another."""
    spawn = multiprocessing.get_context("spawn")
    compilers = [spawn.Process(target=compile_configuration, args=(n,)) for n in range(_MOST_CONFIGURATIONS)]
    for process in compilers:
        process.start()
    importlib.import_module("fla.ops.nsa.parallel")  # It takes seconds, for which the other workers need not wait.
    for process in compilers:
        process.join()
    return functools.partial(autotuned, indices_path)
