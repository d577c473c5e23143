"""Times PyTorch's `embedding_bag` on one table that holds all the rows. Its backward pass takes no step."""

import functools

import torch

from benchmarks.embedding.workloads import BAG, FORWARD, ROWS, STEP, TABLES, USUAL, WIDTH, stacked
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import DEVICE, Tensors, normal, on_device, record


def forward(request: Tensors, sparse: bool = False) -> Tensors:
    return [torch.nn.functional.embedding_bag(*request, mode="sum", sparse=sparse)]


def both(request: Tensors, sparse: bool, cotangent: torch.Tensor) -> Tensors:
    (result,) = forward(request, sparse)
    return result.detach(), *torch.autograd.grad(result, request[1], cotangent)


def workload(name: str) -> None:
    torch.cuda.empty_cache()
    table = normal(TABLES * ROWS, WIDTH, dtype=torch.float32).requires_grad_()
    bags = on_device(stacked(USUAL[name].indices()))
    cotangent = normal(len(bags), WIDTH, dtype=torch.float32)
    pooled = table.detach()[bags].sum(1)
    gradient = torch.zeros_like(table).index_add_(0, bags.ravel(), cotangent.repeat_interleave(BAG, 0))
    for form, dtype in {"int32": torch.int32, "int64": torch.int64}.items():
        request = bags.ravel().to(dtype), table, torch.arange(0, bags.numel(), BAG, device=DEVICE, dtype=dtype)
        call = functools.partial(torch.no_grad()(forward), request)
        record(Record(f"{name}, {FORWARD}", "PyTorch", form), call, [pooled])
        for library, sparse in {"PyTorch": False, "PyTorch with sparse=True": True}.items():
            call = functools.partial(both, request, sparse, cotangent)
            record(Record(f"{name}, {STEP}", library, form), call, [pooled, gradient], part=torch.Tensor.to_dense)
