"""Times compiled FlexAttention, whose masks are made beforehand, and FlashAttention-4."""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.attention.with_torch import block_mask, both_passes, problem
from benchmarks.attention.workloads import FLASH, FLEX, HEADS, PASSES
from benchmarks.harness import channel
from benchmarks.harness.with_torch import Tensors, compiled, on_device, shrink
from benchmarks.programmable.workloads import CAP, SOFT_CAP, WORKLOADS, captured, score_mod


def scored_problem(name: str) -> tuple[Tensors, Tensors, Callable[..., Any]]:
    """q, k, v and a cotangent; the last head's output and gradients; and the score function."""
    work, array = WORKLOADS[name], captured(name)
    score = score_mod(name, torch, None if array is None else on_device(array))
    arrays, expected, _ = problem(work, lambda x, i, j: score(x, work.batch - 1, HEADS - 1, i, j))
    return arrays, expected, score


def flex(name: str) -> None:
    work = WORKLOADS[name]
    mask = block_mask(work)
    torch.cuda.empty_cache()
    arrays, expected, score = scored_problem(name)
    shrink(3)
    attend = functools.partial(compiled(flex_attention), score_mod=score, block_mask=mask)
    steps = PASSES[:1] if work.learns else PASSES  # With the table's gradient, PyTorch 2.11 does not compile it.
    both_passes(FLEX, name, attend, arrays, expected, lambda x: x[-1, -1], steps)


def flash_attention() -> None:
    from flash_attn.cute import flash_attn_func

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out, _ = flash_attn_func(q, k, v, causal=True, softcap=CAP)
        return out

    channel.send("versions", versions={FLASH: importlib.metadata.version("flash-attn-4")})
    arrays, expected, _ = scored_problem(SOFT_CAP)
    arrays = [x.transpose(1, 2).contiguous() for x in arrays]
    both_passes(FLASH, SOFT_CAP, attend, arrays, expected, lambda x: x[-1, :, -1])
