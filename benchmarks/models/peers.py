"""Times PyTorch's grouped product, with the experts' matrices stored either way round."""

import functools
from collections.abc import Callable

import torch

from benchmarks.models.workloads import EXPERTS, GROUPS, INNER, OUTER, PASSES, ROWS, name
from benchmarks.torch_side import Tensors, normal, record, start


def with_gradients(fn: Callable[..., torch.Tensor], g: torch.Tensor, *args: torch.Tensor) -> Tensors:
    result = fn(*args)
    return [result.detach(), *torch.autograd.grad(result, args, g)]


def workload(groups: str) -> None:
    sizes, x, g = GROUPS[groups].tolist(), normal(ROWS, INNER).requires_grad_(), normal(ROWS, OUTER)
    grouped = functools.partial(torch._grouped_mm, offs=torch.tensor(sizes, device="cuda").cumsum(0).int())
    for form, w in (("", normal(EXPERTS, INNER, OUTER)), (", transposed", normal(EXPERTS, OUTER, INNER).mT)):
        w.requires_grad_()
        expected = with_gradients(lambda x, w: torch.cat(list(map(torch.mm, x.split(sizes), w))), g, x, w)
        calls = torch.no_grad()(lambda w=w: [grouped(x, w)]), functools.partial(with_gradients, grouped, g, x, w)
        for step, call, results in zip(PASSES, calls, (expected[:1], expected), strict=True):
            record(f"torch{form}", name(groups, step), call, results)


def main() -> None:
    start()
    for groups in GROUPS:
        workload(groups)


if __name__ == "__main__":
    main()
