"""Times SonicMoE's layer, whose grouped GEMMs are QuACK's."""

import contextlib
import functools
import importlib.metadata
import subprocess
import sys
from collections.abc import Callable, Iterator

import torch

from benchmarks.attention.workloads import PASSES
from benchmarks.harness import timing
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import (
    DEVICE,
    Tensors,
    contender,
    normal,
    on_device,
    relative_error,
    wait,
    with_gradients,
)
from benchmarks.moe import workloads
from benchmarks.moe.workloads import CHECKED, EVEN, EXPERTS, HIDDEN, ROUTINGS, SONIC, TOKENS, TOP_K, WIDTH

type Found = tuple[dict[str, str], list[timing.Contender]]


def layer(
    x: torch.Tensor, router: torch.Tensor, first: torch.Tensor, down: torch.Tensor, is_inference: bool = False
) -> torch.Tensor:
    """Matrices are `[outputs, inputs]`. The rows of `first` are those of the gate and the up projection in turn."""
    from sonicmoe import moe_TC_softmax_topk_layer

    stream = torch.cuda.current_stream().cuda_stream if x.is_cuda else 0
    matrices = first.permute(1, 2, 0), None, down.permute(1, 2, 0), None
    return moe_TC_softmax_topk_layer(x, router, *matrices, TOP_K, stream, is_inference_mode_enabled=is_inference)[0]


def plain_layer(x: torch.Tensor, router: torch.Tensor, first: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    """Every expert runs on every token. The router's logits are rounded to bfloat16, as SonicMoE's are."""
    logits = x @ router.T
    logits, experts = (logits + (logits.bfloat16() - logits).detach()).topk(TOP_K)
    weights = x.new_zeros(len(x), EXPERTS).scatter(1, experts, logits.softmax(1))
    gate, up = torch.einsum("td,ehd->eth", x, first).unflatten(2, (HIDDEN, 2)).unbind(3)
    return torch.einsum("eth,edh->td", torch.nn.functional.silu(gate) * up * weights.T[..., None], down)


def checked_tokens(x: torch.Tensor, router: torch.Tensor) -> torch.Tensor:
    """See `CHECKED`."""
    best = (x.float() @ router.float().T).topk(TOP_K + 1).values
    leads = (best[:, -2] - best[:, -1]).view(CHECKED, -1)
    return torch.arange(CHECKED, device=DEVICE) * leads.shape[1] + leads.argmax(1)


def calls(operands: Tensors, cotangent: torch.Tensor) -> list[timing.Call]:
    """Each of `PASSES`. The forward pass alone is in inference mode, which stores nothing for a backward pass."""
    learned = [x.detach().requires_grad_() for x in operands]
    forward = torch.no_grad()(lambda: [layer(*operands, is_inference=True)])
    return [forward, functools.partial(with_gradients, layer, cotangent, *learned)]


def errors(operands: Tensors, cotangent: torch.Tensor) -> list[float]:
    """Of each of `PASSES`."""
    rows, sampled = checked_tokens(*operands[:2]), torch.zeros_like(cotangent)
    sampled[rows] = cotangent[rows]
    wide = [x.float().requires_grad_() for x in (operands[0][rows], *operands[1:])]
    expected = with_gradients(plain_layer, cotangent[rows].float(), *wide)
    found = [[x[rows] if n < 2 else x for n, x in enumerate(call())] for call in calls(operands, sampled)]
    return [relative_error(results, expected[: len(results)], lambda x: x) for results in found]


def wrap_products(wrapper: Callable[..., Callable[..., object]]) -> None:
    """Replaces each of QuACK's GEMMs where SonicMoE has imported it."""
    from sonicmoe.functional import backward, forward

    for module, name in ((forward, "gemm"), (forward, "gemm_gated"), (backward, "gemm"), (backward, "gemm_dgated")):
        setattr(module, name, wrapper(getattr(module, name)))


@contextlib.contextmanager
def _only_compiling_sums() -> Iterator[None]:
    """Triton compiles each candidate for the sums over a token's experts, but chooses among them only afterwards."""
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel

    def run_once(call: timing.Call, quantiles: tuple[float, ...]) -> list[float]:
        call()
        return [0.0 for _ in quantiles]

    token_gather_sum_kernel.do_bench = run_once
    yield
    del token_gather_sum_kernel.do_bench
    token_gather_sum_kernel.cache.clear()


def sonic(is_tuned: bool) -> Callable[[], Found]:
    """Runs as a `Guest` of the job that times jbs. Without `is_tuned`, QuACK's GEMMs keep their default tiles."""
    if is_tuned:
        subprocess.run([sys.executable, "-m", "benchmarks.moe.precompile"], check=False)
    options = {"tuned": False}
    wrap_products(lambda product: lambda *args, **given: product(*args, **given, **options))
    torch.manual_seed(0)
    x, cotangent = normal(TOKENS, WIDTH), normal(TOKENS, WIDTH)
    x[:, 0] = 1
    matrices = normal(EXPERTS, 2 * HIDDEN, WIDTH) * WIDTH**-0.5, normal(EXPERTS, WIDTH, HIDDEN) * HIDDEN**-0.5
    operands = {name: (x, on_device(workloads.router(name)).T.bfloat16().contiguous(), *matrices) for name in ROUTINGS}
    with _only_compiling_sums():
        for call in calls(operands[EVEN], cotangent):
            wait(call())

    def autotuned() -> Found:
        """The first calls autotune, with even routing."""
        options["tuned"], contenders = is_tuned, []
        for call in calls(operands[EVEN], cotangent):
            wait(call())
        for routing, own in operands.items():
            for step, call, error in zip(PASSES, calls(own, cotangent), errors(own, cotangent), strict=True):
                label = Record(workloads.work_of(routing, step, is_tuned), SONIC, error=error)
                contenders.append(contender(label, call))
        packages = {SONIC: "sonic-moe", "QuACK": "quack-kernels"}
        return {name: importlib.metadata.version(package) for name, package in packages.items()}, contenders

    return autotuned
