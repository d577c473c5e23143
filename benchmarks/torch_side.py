"""What the benchmarks of PyTorch's peers share."""

import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import blksprs
import torch

from benchmarks.common import Record, measure

Tensors = Sequence[torch.Tensor]


def start() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(json.dumps({"versions": {"PyTorch": torch.__version__, "blksprs": blksprs.__version__}}), flush=True)


def record(
    library: str, work: str, call: Callable[[], Tensors], expected: Tensors, part: Any = lambda x: x, **facts: Any
) -> None:
    """Times `call`, and compares that `part` of each result with `expected`."""
    results, seconds, first = measure(call, lambda _: torch.cuda.synchronize())
    errors = [(part(x).float() - y).norm() / y.float().norm() for x, y in zip(results, expected, strict=True)]
    Record(library, work, seconds, first, float(torch.stack(errors).max()), **facts).emit()


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def device_copy() -> None:
    source = normal(2**30)
    target = torch.empty_like(source)
    record("torch", "device copy", lambda: [target.copy_(source)], [source], amount=2 * source.nbytes)
