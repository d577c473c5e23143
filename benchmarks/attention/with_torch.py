"""Times FlashAttention-4, compiled FlexAttention and blksprs. Their masks and layout caches are made beforehand."""

import functools
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from benchmarks.attention.workloads import (
    BLKSPRS,
    FLASH,
    FLEX,
    PASSES,
    REFERENCE_ROWS,
    WINDOW,
    WORKLOADS,
    Workload,
    document_ids,
)
from benchmarks.harness import timing
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import (
    DEVICE,
    Tensors,
    compiled,
    normal,
    on_device,
    record,
    relative_error,
    shrink,
    wait,
)

BLKSPRS_BLOCK = 64  # the largest that its attention takes


def problem(work: Workload, score: Callable[..., Any] = lambda x, i, j: x) -> tuple[Tensors, Tensors, torch.Tensor]:
    """q, k, v and a cotangent; the last head's output and gradients; and the dense mask."""
    arrays = [normal(work.batch, heads, work.length, size) for heads, size in work.head_shapes]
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


def calls(attend: Callable[..., Any], arrays: Tensors, expected: Tensors) -> Iterator[tuple[str, timing.Call, Tensors]]:
    """Each of `PASSES`, with its call and what that should give."""
    qkv = [x.detach().requires_grad_() for x in arrays[:3]]
    yield PASSES[0], torch.no_grad()(lambda: [attend(*qkv)]), expected[:1]
    yield PASSES[1], lambda: torch.autograd.grad(attend(*qkv), qkv, arrays[3]), expected[1:]


def both_passes(
    library: str,
    name: str,
    attend: Callable[..., Any],
    arrays: Tensors,
    expected: Tensors,
    last_head: Any,
    steps: Sequence[str] = PASSES,
) -> None:
    for step, call, wanted in calls(attend, arrays, expected):
        if step in steps:
            record(Record(f"{name}, {step}", library), call, wanted, last_head)


def flash_function(work: Workload) -> Callable[..., Any]:
    """FlashAttention-4 with the workload's mask. It returns the output and the log-sum-exp."""
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    if work.kind == "documents":
        sizes = np.bincount(document_ids(work.length))
        starts, longest = on_device(np.cumsum([0, *sizes], dtype=np.int32)), int(sizes.max())
        options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
        return functools.partial(flash_attn_varlen_func, causal=True, **options)
    if work.block:
        lists = [full_blocks(x) for x in (work.blocks, work.blocks.T.copy())]
        forward, backward = (BlockSparseTensorsTorch(*x, block_size=(work.block, work.block)) for x in lists)
        return functools.partial(flash_attn_func, block_sparse_tensors=forward, block_sparse_tensors_bwd=backward)
    window = (WINDOW - 1, 0) if work.kind == "window" else (None, None)
    return functools.partial(flash_attn_func, causal=work.kind != "full", window_size=window)


def flash(name: str) -> tuple[dict[str, str], list[timing.Contender]]:
    """Runs as a `Guest` of the job that times jbs."""
    work = WORKLOADS[name]
    attend, (arrays, expected) = flash_function(work), problem(work)[:2]
    arrays = [x.transpose(1, 2).contiguous() for x in arrays]
    if work.kind == "documents":
        arrays = [x[0] for x in arrays]
    torch.cuda.empty_cache()
    contenders = []
    for step, call, wanted in calls(lambda *qkv: attend(*qkv)[0], arrays, expected):
        error = relative_error(call(), wanted, lambda x: x[..., -1, :].flatten(0, -2)[-work.length :])
        label = Record(f"{name}, {step}", FLASH, error=error)
        contenders.append(timing.Contender(label, functools.partial(timing.batch, call, wait)))
    return {FLASH: importlib.metadata.version("flash-attn-4")}, contenders


def full_blocks(blocks: np.ndarray) -> Tensors:
    """Each row's count and list of partial blocks, of which there are none, and then of full ones."""
    stored = on_device(blocks)[None, None].int()
    full = stored.sum(-1).int(), stored.argsort(dim=-1, descending=True, stable=True).int()
    return *map(torch.zeros_like, full), *full


def block_mask(work: Workload) -> BlockMask:
    if work.block:
        return BlockMask.from_kv_blocks(*full_blocks(work.blocks), BLOCK_SIZE=work.block)
    sees = work.sees(on_device)
    return create_block_mask(lambda batch, head, i, j: sees(i, j), None, None, work.length, work.length, DEVICE)


def flex(name: str) -> None:
    work = WORKLOADS[name]
    mask = None if work.kind == "full" else block_mask(work)
    torch.cuda.empty_cache()
    arrays, expected = problem(work)[:2]
    shrink(4)
    # The default backward tiles do not fit blocks of 64, and only autotuning offers others.
    kernel = compiled(flex_attention, mode="max-autotune-no-cudagraphs" if work.block == 64 else None)
    attend = functools.partial(kernel, block_mask=mask, enable_gqa=work.group > 1)
    both_passes(FLEX, name, attend, arrays, expected, lambda x: x[-1, -1])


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
    both_passes(BLKSPRS, name, attend, packed, wanted, lambda x: x[-count:])
