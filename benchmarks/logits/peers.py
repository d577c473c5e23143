"""Times `torch.compile` of two ways to write log-probabilities and entropy."""

import functools
from collections.abc import Callable, Sequence

import torch

from benchmarks.logits.workloads import CHECKED, FUNCTIONS, PASSES, ROWS, SPREAD, TEMPERATURE, VOCABULARIES, name
from benchmarks.torch_side import Tensors, device_copy, normal, record, start


def log_softmax(logits: torch.Tensor, index: torch.Tensor, temperature: torch.Tensor) -> Tensors:
    log_probs = (logits.to(temperature.dtype) / temperature).log_softmax(-1)
    return log_probs.gather(-1, index), -(log_probs.exp() * log_probs).sum(-1)


def logsumexp(logits: torch.Tensor, index: torch.Tensor, temperature: torch.Tensor) -> Tensors:
    scaled = logits.float() * (1 / temperature)
    lse = scaled.logsumexp(-1, keepdim=True)
    chosen = logits.gather(-1, index).float() / temperature
    return chosen - lse, lse[:, 0] - (scaled.softmax(-1) * scaled).sum(-1)


FORMS = {"torch.compile, log_softmax": log_softmax, "torch.compile, logsumexp": logsumexp}


def chosen_results(form: Callable[..., Tensors], wanted: Sequence[int], *args: torch.Tensor) -> Tensors:
    results = form(*args)
    return [results[which] for which in wanted]


def with_gradient(
    fn: Callable[..., Tensors], cotangents: Tensors, logits: torch.Tensor, *rest: torch.Tensor
) -> Tensors:
    results = fn(logits, *rest)
    return [*(x.detach() for x in results), *torch.autograd.grad(results, logits, cotangents)]


def workload(vocabulary: int) -> None:
    logits = (SPREAD * normal(ROWS, vocabulary)).requires_grad_()
    index = torch.randint(vocabulary, (ROWS, 1), device="cuda")
    args = logits, index, torch.tensor(TEMPERATURE, device="cuda")
    exact = logits[-CHECKED:].detach().double().requires_grad_(), index[-CHECKED:], args[2].double()
    for function, wanted in FUNCTIONS.items():
        cotangents = [torch.randn((ROWS, 1) if which == 0 else ROWS, device="cuda") for which in wanted]
        reference = functools.partial(chosen_results, log_softmax, wanted)
        expected = with_gradient(reference, [x[-CHECKED:].double() for x in cotangents], *exact)
        for library, form in FORMS.items():
            torch.compiler.reset()
            fn = functools.partial(torch.compile(chosen_results, dynamic=False, fullgraph=True), form, wanted)
            calls = (
                functools.partial(torch.no_grad()(fn), *args),
                functools.partial(with_gradient, fn, cotangents, *args),
            )
            for step, call, results in zip(PASSES, calls, (expected[:-1], expected), strict=True):
                record(library, name(function, step, ROWS, vocabulary), call, results, part=lambda x: x[-CHECKED:])


def main() -> None:
    start()
    device_copy()
    for vocabulary in VOCABULARIES:
        workload(vocabulary)


if __name__ == "__main__":
    main()
