"""Times `torch.compile` of two ways to write log-probabilities and entropy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import DEVICE, Tensors, compiled, normal, on_device, record
from benchmarks.logits.workloads import CHECKED, FUNCTIONS, PASSES, SPREAD, TEMPERATURE, Shape


def log_softmax(logits: torch.Tensor, index: torch.Tensor, temperature: torch.Tensor) -> Tensors:
    log_probs = (logits.to(temperature.dtype) / temperature).log_softmax(-1)
    return log_probs.gather(-1, index), -(log_probs.exp() * log_probs).sum(-1)


def logsumexp(logits: torch.Tensor, index: torch.Tensor, temperature: torch.Tensor) -> Tensors:
    scaled = logits.float() * (1 / temperature)
    lse = scaled.logsumexp(-1, keepdim=True)
    chosen = logits.gather(-1, index).float() / temperature
    return chosen - lse, lse[:, 0] - (scaled.softmax(-1) * scaled).sum(-1)


FORMS = {"log_softmax": log_softmax, "logsumexp": logsumexp}


def chosen_results(form: Callable[..., Tensors], wanted: Sequence[int], *args: torch.Tensor) -> Tensors:
    results = form(*args)
    return [results[which] for which in wanted]


def with_gradient(
    fn: Callable[..., Tensors], cotangents: Tensors, logits: torch.Tensor, *rest: torch.Tensor
) -> Tensors:
    results = fn(logits, *rest)
    return [*(x.detach() for x in results), *torch.autograd.grad(results, logits, cotangents)]


def workload(function: str, *fields: Any) -> None:
    shape, wanted = Shape(*fields), FUNCTIONS[function]
    rows, vocabulary = shape.dimensions
    logits = (SPREAD * normal(rows, vocabulary)).requires_grad_()
    index = torch.randint(vocabulary, (rows, 1), device=DEVICE)
    args = logits, index, on_device(TEMPERATURE)
    exact = logits[-CHECKED:].detach().double().requires_grad_(), index[-CHECKED:], args[2].double()
    cotangents = [torch.randn((rows, 1) if which == 0 else rows, device=DEVICE) for which in wanted]
    reference = functools.partial(chosen_results, log_softmax, wanted)
    expected = with_gradient(reference, [x[-CHECKED:].double() for x in cotangents], *exact)
    for name, form in FORMS.items():
        torch.compiler.reset()
        fn = functools.partial(compiled(chosen_results, fullgraph=True), form, wanted)
        calls = functools.partial(torch.no_grad()(fn), *args), functools.partial(with_gradient, fn, cotangents, *args)
        for step, call, results in zip(PASSES, calls, (expected[:-1], expected), strict=True):
            record(Record(shape.work(function, step), "torch.compile", name), call, results, lambda x: x[-CHECKED:])
