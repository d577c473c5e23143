"""Times compiled FlexAttention and blksprs. Their masks and layout caches are made beforehand."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from benchmarks.attention.workloads import PASSES, REFERENCE_ROWS, WORKLOADS, Workload
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import DEVICE, Tensors, compiled, normal, on_device, record, shrink

BLKSPRS_BLOCK = 64  # the largest that its attention takes


def problem(work: Workload, score: Callable[..., Any] = lambda x, i, j: x) -> tuple[Tensors, Tensors, torch.Tensor]:
    """q, k, v and a cotangent; the last head's output and gradients; and the dense mask."""
    arrays = [normal(work.batch, heads, work.length, work.size) for heads in work.head_counts]
    index, sees = torch.arange(work.length, device=DEVICE), work.sees(on_device)
    visible = torch.cat([sees(rows[:, None], index[None]) for rows in index.split(REFERENCE_ROWS)])
    q, k, v, g = (x[-1, -(x.shape[1] // work.key_heads) :].float().requires_grad_() for x in arrays)
    outs = []
    for start in range(0, work.length, REFERENCE_ROWS):
        rows = slice(start, start + REFERENCE_ROWS)
        scores = score(q[:, rows] @ k.mT * work.size**-0.5, index[rows, None], index)
        out = torch.where(visible[rows], scores, -torch.inf).softmax(-1) @ v
        out.backward(g[:, rows].detach())
        outs.append(out.detach())
    return arrays, [x[-1] for x in (torch.cat(outs, 1), q.grad, k.grad, v.grad)], visible


def both_passes(
    library: str,
    name: str,
    attend: Callable[..., Any],
    arrays: Tensors,
    expected: Tensors,
    last_head: Any,
    steps: Sequence[str] = PASSES,
) -> None:
    qkv = [x.detach().requires_grad_() for x in arrays[:3]]
    calls = torch.no_grad()(lambda: [attend(*qkv)]), lambda: torch.autograd.grad(attend(*qkv), qkv, arrays[3])
    for step, call, wanted in zip(PASSES, calls, (expected[:1], expected[1:]), strict=True):
        if step in steps:
            record(Record(f"{name}, {step}", library), call, wanted, part=last_head)


def block_mask(work: Workload) -> BlockMask:
    if work.block:
        stored = on_device(work.blocks)[None, None].int()
        full = stored.sum(-1).int(), stored.argsort(dim=-1, descending=True, stable=True).int()
        return BlockMask.from_kv_blocks(*map(torch.zeros_like, full), *full, BLOCK_SIZE=work.block)
    sees = work.sees(on_device)
    return create_block_mask(lambda batch, head, i, j: sees(i, j), None, None, work.length, work.length, DEVICE)


def flex(name: str) -> None:
    work = WORKLOADS[name]
    mask = block_mask(work)
    torch.cuda.empty_cache()
    arrays, expected = problem(work)[:2]
    shrink(4)
    # The default backward tiles do not fit blocks of 64, and only autotuning offers others.
    kernel = compiled(flex_attention, mode="max-autotune-no-cudagraphs" if work.block == 64 else None)
    attend = functools.partial(kernel, block_mask=mask, enable_gqa=work.group > 1)
    both_passes("FlexAttention", name, attend, arrays, expected, lambda x: x[-1, -1])


def blocks_of(x: torch.Tensor) -> torch.Tensor:
    """`[..., block rows, block columns, 64, 64]`."""
    return x.unflatten(-1, (-1, BLKSPRS_BLOCK)).unflatten(-3, (-1, BLKSPRS_BLOCK)).transpose(-3, -2)


def block_sparse(name: str) -> None:
    import blksprs  # The rest of this module serves a family that does without it.

    work = WORKLOADS[name]
    torch.cuda.empty_cache()
    arrays, expected, visible = problem(work)
    matrices, cells = work.batch * work.heads, blocks_of(visible)
    stored, options = cells.any((-2, -1)), {"layout_cache": {}}
    partial = stored & ~cells.all((-2, -1))
    if work.kind == "causal":
        options["causal_lengths"] = torch.full((matrices,), work.length, device=DEVICE)
    elif partial.any():
        options["attention_mask"] = (~cells[partial]).repeat(matrices, 1, 1).to(torch.bfloat16)
        options["sparsity_layout_mask"] = partial.repeat(matrices, 1, 1)
    full = torch.ones((matrices, *blocks_of(expected[0]).shape[:2]), dtype=torch.bool, device=DEVICE)
    layout, count = stored.repeat(matrices, 1, 1), full[0].numel()
    del visible, cells

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return blksprs.ops.flash_attention(q, full, k, full, v, full, layout, BLKSPRS_BLOCK, **options)

    packed, wanted = ([blocks_of(x).flatten(0, -3).contiguous() for x in group] for group in (arrays, expected))
    both_passes("blksprs", name, attend, packed, wanted, lambda x: x[-count:])
