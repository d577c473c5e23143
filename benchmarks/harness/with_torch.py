"""Checked timings of PyTorch functions."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.testing

from benchmarks.harness import channel, timing
from benchmarks.harness.jobs import TINY, Job
from benchmarks.harness.results import Record

Tensors = Sequence[torch.Tensor]

DEVICE = "cpu" if TINY and not torch.cuda.is_available() else "cuda"


def start(job: Job) -> dict[str, str]:
    """Returns the versions."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]))
    triton.testing.do_bench = _undisturbed(triton.testing.do_bench, position=0)
    versions = {"PyTorch": str(torch.__version__), "PyTorch's Triton": triton.__version__}
    with contextlib.suppress(ImportError):  # Only the jobs that time it need it.
        versions["blksprs"] = importlib.import_module("blksprs").__version__
    return versions


def _undisturbed(benchmark: Callable[..., Any], position: int) -> Callable[..., Any]:
    """An autotuner's timer that runs while the GPU is idle, for otherwise it would choose slow kernels for a peer."""

    @functools.wraps(benchmark)
    def wrapper(*args: Any, **options: Any) -> Any:
        if len(args) > position:
            args[position]()  # The candidate compiles in its first call, which need not hold up the other workers.
            wait()
        with channel.alone():
            return benchmark(*args, **options)

    return wrapper


@functools.cache
def _quieten_inductor() -> None:
    from torch._inductor.runtime.benchmarking import benchmarker

    kind = type(benchmarker)
    kind.benchmark_gpu = _undisturbed(kind.benchmark_gpu, position=1)


def compiled(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile` for fixed shapes."""
    _quieten_inductor()
    return torch.compile(fn, dynamic=False, **options)


def shrink(gib: float) -> None:
    """Hands back all of the job's GPU memory but that much, so that other jobs can start while this one compiles."""
    torch.cuda.empty_cache()
    channel.send("shrink", gib=gib)


def wait(_: Any = None) -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def on_device(array: Any) -> torch.Tensor:
    return torch.tensor(array, device=DEVICE)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def with_gradients(fn: Callable[..., torch.Tensor], cotangent: torch.Tensor, *args: torch.Tensor) -> Tensors:
    result = fn(*args)
    return [result.detach(), *torch.autograd.grad(result, args, cotangent)]


def relative_error(results: Tensors, expected: Tensors, part: Callable[[Any], Any]) -> float:
    """The largest, over that `part` of each result."""
    errors = [(part(x).float() - y).norm() / y.float().norm() for x, y in zip(results, expected, strict=True)]
    return float(torch.stack(errors).max())


def temporaries(call: Callable[[], Tensors]) -> int:
    """The most bytes that a call holds beyond its arguments and results."""
    if DEVICE != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats()
    _results = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def contender(label: Record, call: Callable[[], Tensors]) -> timing.Contender:
    """The caller has checked the result, and put its error in `label`."""
    return timing.Contender(label._replace(temporaries=temporaries(call)), functools.partial(timing.batch, call, wait))


def record(
    label: Record, call: Callable[[], Tensors], expected: Tensors, part: Callable[[Any], Any] = lambda x: x
) -> None:
    """Times `call`, and compares that `part` of each result with `expected`."""

    def measure() -> dict[str, Any]:
        return {"error": relative_error(call(), expected, part), "seconds": timing.median_seconds(call, wait)}

    channel.attempt(label, measure)
