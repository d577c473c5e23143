"""Times PyTorch's `embedding_bag` on one table that holds all the rows. Its backward pass takes no step."""

import torch

from benchmarks.embedding import workloads
from benchmarks.embedding.workloads import BAG, FORWARD, ROWS, STEP, TABLES, WIDTH, name
from benchmarks.torch_side import Tensors, device_copy, record, start


def workload(case: str, alpha: float) -> None:
    table = torch.randn(TABLES * ROWS, WIDTH, device="cuda", requires_grad=True)
    bags = torch.as_tensor(workloads.stacked(workloads.indices(alpha)), device="cuda")
    cotangent = torch.randn(len(bags), WIDTH, device="cuda")
    pooled = table.detach()[bags].sum(1)
    gradient = torch.zeros_like(table).index_add_(0, bags.ravel(), cotangent.repeat_interleave(BAG, 0))
    for dtype in (torch.int32, torch.int64):
        request = bags.ravel().to(dtype), table, torch.arange(0, bags.numel(), BAG, device="cuda", dtype=dtype)

        def forward(sparse: bool = False, request: Tensors = request) -> Tensors:
            return [torch.nn.functional.embedding_bag(*request, mode="sum", sparse=sparse)]

        def both(sparse: bool) -> Tensors:
            (result,) = forward(sparse)
            return result.detach(), *torch.autograd.grad(result, table, cotangent)

        record(f"PyTorch, dense, {dtype}", name(FORWARD, case), torch.no_grad()(forward), [pooled])
        for kind, sparse in (("dense", False), ("sparse", True)):
            library, expected = f"PyTorch, {kind}, {dtype}", [pooled, gradient]
            record(library, name(STEP, case), lambda sparse=sparse: both(sparse), expected, part=torch.Tensor.to_dense)


def main() -> None:
    start()
    device_copy()
    for case, alpha in workloads.DISTRIBUTIONS.items():
        workload(case, alpha)


if __name__ == "__main__":
    main()
