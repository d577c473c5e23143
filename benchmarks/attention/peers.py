"""Times compiled FlexAttention and blksprs. Their masks and layout caches are made beforehand."""

import functools
from collections.abc import Callable
from typing import Any

import blksprs
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from benchmarks.attention.workloads import PASSES, WORKLOADS, Workload
from benchmarks.torch_side import Tensors, normal, record, start

BLKSPRS_BLOCK = 64  # the largest that its attention takes

on_gpu = functools.partial(torch.as_tensor, device="cuda")


def both_passes(
    library: str, work: Workload, attend: Callable[..., Any], arrays: Tensors, expected: Tensors, last_head: Any
) -> None:
    qkv = [x.detach().requires_grad_() for x in arrays[:3]]
    calls = torch.no_grad()(lambda: [attend(*qkv)]), lambda: torch.autograd.grad(attend(*qkv), qkv, arrays[3])
    for name, call, wanted in zip(PASSES, calls, (expected[:1], expected[1:]), strict=True):
        record(library, f"{work.name}, {name}", call, wanted, part=last_head)


def flex(work: Workload, arrays: Tensors, expected: Tensors) -> None:
    if work.block:
        stored = on_gpu(work.blocks)[None, None].int()
        full = stored.sum(-1).int(), stored.argsort(dim=-1, descending=True, stable=True).int()
        mask = BlockMask.from_kv_blocks(*map(torch.zeros_like, full), *full, BLOCK_SIZE=work.block)
    else:
        sees = work.sees(on_gpu)
        mask = create_block_mask(lambda batch, head, i, j: sees(i, j), None, None, work.length, work.length)
    # The default backward tiles do not fit blocks of 64, and only autotuning offers others.
    compiled = torch.compile(
        flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs" if work.block == 64 else None
    )
    attend = functools.partial(compiled, block_mask=mask, enable_gqa=work.group > 1)
    both_passes("FlexAttention", work, attend, arrays, expected, lambda x: x[-1, -1])


def blocks_of(x: torch.Tensor) -> torch.Tensor:
    """`[..., block rows, block columns, 64, 64]`."""
    return x.unflatten(-1, (-1, BLKSPRS_BLOCK)).unflatten(-3, (-1, BLKSPRS_BLOCK)).transpose(-3, -2)


def block_sparse(work: Workload, arrays: Tensors, expected: Tensors, visible: torch.Tensor) -> None:
    matrices, cells = work.batch * work.heads, blocks_of(visible)
    stored, options = cells.any((-2, -1)), {"layout_cache": {}}
    partial = stored & ~cells.all((-2, -1))
    if work.kind == "causal":
        options["causal_lengths"] = torch.full((matrices,), work.length, device="cuda")
    elif partial.any():
        options["attention_mask"] = (~cells[partial]).repeat(matrices, 1, 1).to(torch.bfloat16)
        options["sparsity_layout_mask"] = partial.repeat(matrices, 1, 1)
    full = torch.ones((matrices, *blocks_of(expected[0]).shape[:2]), dtype=torch.bool, device="cuda")
    layout, count = stored.repeat(matrices, 1, 1), full[0].numel()

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return blksprs.ops.flash_attention(q, full, k, full, v, full, layout, BLKSPRS_BLOCK, **options)

    packed, wanted = ([blocks_of(x).flatten(0, -3).contiguous() for x in group] for group in (arrays, expected))
    both_passes("blksprs", work, attend, packed, wanted, lambda x: x[-count:])


def workload(work: Workload) -> None:
    arrays = [normal(work.batch, heads, work.length, work.size) for heads in work.head_counts]
    index = torch.arange(work.length, device="cuda")
    visible = work.sees(on_gpu)(index[:, None], index[None])
    q, k, v, g = (x[-1, -(x.shape[1] // work.key_heads) :].float().requires_grad_() for x in arrays)
    out = torch.where(visible, q @ k.mT * work.size**-0.5, -torch.inf).softmax(-1) @ v
    expected = [x[-1] for x in (out.detach(), *torch.autograd.grad(out, (q, k, v), g))]
    torch.cuda.empty_cache()
    flex(work, arrays, expected)
    if work.group == 1:  # blksprs has no grouped heads.
        block_sparse(work, arrays, expected, visible)


def main() -> None:
    start()
    torch._dynamo.config.recompile_limit = 4 * len(WORKLOADS)
    for work in WORKLOADS:
        workload(work)


if __name__ == "__main__":
    main()
