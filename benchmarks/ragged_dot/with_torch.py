"""Times PyTorch's grouped product, with the experts' matrices stored either way round."""

import functools

import torch

from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import normal, on_device, record, with_gradients
from benchmarks.ragged_dot.workloads import EXPERTS, GROUPS, INNER, OUTER, PASSES, ROWS


def grouped_mm(groups: str) -> None:
    sizes, x, g = GROUPS[groups].tolist(), normal(ROWS, INNER).requires_grad_(), normal(ROWS, OUTER)
    grouped = functools.partial(torch._grouped_mm, offs=on_device(sizes).cumsum(0).int())
    for form, w in (("plain", normal(EXPERTS, INNER, OUTER)), ("transposed", normal(EXPERTS, OUTER, INNER).mT)):
        w.requires_grad_()
        expected = with_gradients(lambda x, w: torch.cat(list(map(torch.mm, x.split(sizes), w))), g, x, w)
        calls = torch.no_grad()(lambda w=w: [grouped(x, w)]), functools.partial(with_gradients, grouped, g, x, w)
        for step, call, results in zip(PASSES, calls, (expected[:1], expected), strict=True):
            record(Record(f"{groups}, {step}", "PyTorch", form), call, results)
