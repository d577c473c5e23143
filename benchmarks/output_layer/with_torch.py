"""Times the linear cross-entropies of QuACK and Liger, which take a `[vocabulary, width]` weight."""

import functools
import importlib.metadata
from collections.abc import Callable

import torch

from benchmarks.harness import timing
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import Tensors, contender, normal, on_device, relative_error, wait
from benchmarks.output_layer import workloads
from benchmarks.output_layer.workloads import CHUNK, LIGER, LOSSES, QUACK, TOKENS, VOCABULARY, WIDTH

_PACKAGES = {QUACK: "quack-kernels", LIGER: "liger-kernel"}

type Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
type Forms = tuple[str, dict[str, Loss]]  # a library, and its losses by the names of their forms
type Found = tuple[dict[str, str], list[timing.Contender]]


def quack() -> Forms:
    """On Hopper the default is its scaled-exp pipeline, which has fixed tiles and so nothing to autotune."""
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return QUACK, {"": chunked_linear_cross_entropy}


def quack_with_cublas() -> Forms:
    """Its other pipeline, in which cuBLAS makes the logits and the gradient of `hidden`."""
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return QUACK, {"cuBLAS": functools.partial(chunked_linear_cross_entropy, use_scaled_exp=False, tuned=False)}


def liger() -> Forms:
    """By default a chunk has 512 tokens. The larger budgets give it 2,048 and 4,096."""
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    def loss(budget: int, *operands: torch.Tensor) -> torch.Tensor:
        defaults = None, None, workloads.IGNORED, 0.0, 0.0, "mean", None, False, None, False, False, False, None, None
        return LigerFusedLinearCrossEntropyFunction.apply(*operands, *defaults, budget)[0]

    return LIGER, {f"chunk_mem_const={n}" * (n > 1): functools.partial(loss, n) for n in (1, 8, 16)}


def liger_for_hopper() -> Forms:
    """Its kernels in the CuTe DSL, which hold all the logits."""
    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import liger_fused_linear_cross_entropy_sm90

    return LIGER, {"CuTe DSL": liger_fused_linear_cross_entropy_sm90}


def calls(loss: Loss, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> list[timing.Call]:
    """Each of `LOSSES`."""
    learned = [x.detach().requires_grad_() for x in (hidden, weight)]

    def with_gradients() -> Tensors:
        result = loss(*learned, labels)
        return [result.detach(), *torch.autograd.grad(result, learned)]

    return [torch.no_grad()(lambda: [loss(hidden, weight, labels)]), with_gradients]


def reference(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> Tensors:
    """The loss and the checked gradients, from float32 logits."""
    hidden, weight, classes = hidden.float(), weight.float(), on_device(workloads.checked_classes())
    losses, rows, columns = [], [], []
    for tokens, own_labels in zip(hidden.split(CHUNK), labels.split(CHUNK), strict=True):
        logits = (tokens @ weight.T).requires_grad_()
        loss = torch.nn.functional.cross_entropy(logits, own_labels, reduction="sum") / TOKENS
        (gradient,) = torch.autograd.grad(loss, logits)
        losses.append(loss.detach())
        rows.append(gradient[-1].clone())
        columns.append(gradient[:, classes])
    gradients = torch.stack(rows) @ weight, torch.cat(columns).T @ hidden
    return [torch.stack(losses).sum(), *workloads.checked_gradients(*gradients)]


def checked_part(loss: torch.Tensor, *gradients: torch.Tensor) -> Tensors:
    if not gradients:
        return [loss]
    of_tokens, of_classes = gradients[0][CHUNK - 1 :: CHUNK], gradients[1][on_device(workloads.checked_classes())]
    return [loss, *workloads.checked_gradients(of_tokens, of_classes)]


def peer(name: str) -> Callable[[], Found]:
    """Runs as a `Guest` of the job that times jbs. The check waits until XLA no longer autotunes on the GPU."""
    library, forms = {fn.__name__: fn for fn in (quack, quack_with_cublas, liger, liger_for_hopper)}[name]()
    torch.manual_seed(0)
    operands = normal(TOKENS, WIDTH), normal(VOCABULARY, WIDTH) * WIDTH**-0.5, on_device(workloads.labels()).long()
    labelled = {
        Record(work, library, form): call
        for form, loss in forms.items()
        for work, call in zip(LOSSES, calls(loss, *operands), strict=True)
    }
    for call in labelled.values():
        wait(call())

    def checked() -> Found:
        expected, contenders = reference(*operands), []
        for label, call in labelled.items():
            found = checked_part(*call())
            error = relative_error(found, expected[: len(found)], lambda x: x)
            contenders.append(contender(label._replace(error=error), call))
        return {library: importlib.metadata.version(_PACKAGES[library])}, contenders

    return checked
