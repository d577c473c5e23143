"""Times FlashAttention-4 on paged caches."""

import functools
import importlib.metadata

import torch

from benchmarks.attention.workloads import FLASH
from benchmarks.harness import timing
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import Tensors, normal, on_device, relative_error, wait
from benchmarks.paged.workloads import FOR_FLASH, LONG, WORKLOADS, Workload


@functools.cache
def array(_name: str, shape: tuple[int, ...]) -> torch.Tensor:
    return normal(*shape)


def calls(work: Workload, arrays: Tensors, splits: int) -> timing.Call:
    """On Hopper it has no split-KV. So each long sequence may be cut into `splits` of a batch, and merged here."""
    from flash_attn.cute import flash_attn_varlen_func

    q, (k, v) = arrays[0], (x.unflatten(0, (-1, work.page)) for x in arrays[1:])
    table = on_device(work.table).view(len(work.table) * splits, -1)
    lengths = [(on_device(x).int() // splits).repeat_interleave(splits) for x in work.calls]
    attend = functools.partial(flash_attn_varlen_func, page_table=table, max_seqlen_k=table.shape[1] * work.page)
    if work.counts:
        options = {"cu_seqlens_q": on_device(work.starts), "max_seqlen_q": max(work.counts), "causal": True}
        return lambda: [attend(q, k, v, seqused_k=x, **options)[0] for x in lengths]
    if splits == 1:
        return lambda: [attend(q[:, None], k, v, seqused_k=x)[0][:, 0] for x in lengths]

    def merged(length: torch.Tensor) -> torch.Tensor:
        out, lse = attend(q[:, None].repeat_interleave(splits, 0), k, v, seqused_k=length, return_lse=True)
        return (out.view(len(q), splits, work.heads, -1) * lse.view(len(q), splits, work.heads, 1).softmax(1)).sum(1)

    return lambda: [merged(x) for x in lengths]


def flash(group: str) -> tuple[dict[str, str], list[timing.Contender]]:
    """Runs as a `Guest` of the job that times jbs."""
    contenders = []
    for name in FOR_FLASH[group]:
        work = WORKLOADS[name]
        arrays = array("q", work.q_shape), array("k", work.slots_shape), array("v", work.slots_shape)
        expected = on_device(work.expected(*arrays, lambda x: x.float().cpu().numpy()))
        for splits in (1, 2, 4) if name in LONG.values() else (1,):
            call = calls(work, arrays, splits)
            error = relative_error(call(), expected, lambda x, work=work: x[work.checked_rows, -1])
            label = Record(name, FLASH, f"{splits} splits" * (splits > 1), error=error)
            contenders.append(timing.Contender(label, functools.partial(timing.batch, call, wait)))
    return {FLASH: importlib.metadata.version("flash-attn-4")}, contenders
