"""Times one of blksprs's operations, with layout caches, warm autotuning and no validation."""

from collections.abc import Callable
from typing import Any

import blksprs
import numpy as np
import torch

from benchmarks.harness import channel, timing
from benchmarks.harness.blockwise.workloads import Operation, Problem, axis_of, is_sparse, work_of
from benchmarks.harness.results import Record
from benchmarks.harness.with_torch import DEVICE, Tensors, on_device, wait

# From an operation's name and its operands in blksprs's formats, to a call that returns a dense tensor, or blocks
# with their layout.
Prepare = Callable[[str, Problem, Tensors], Callable[[], Any]]


def packed(dense: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
    """The stored blocks of the whole batch, by plain indexing."""
    batch, rows, columns = layout.shape
    return dense.reshape(batch, rows, dense.shape[1] // rows, columns, -1).transpose(2, 3)[layout].contiguous()


def unpacked(blocks: torch.Tensor, layout: torch.Tensor, fill: float) -> torch.Tensor:
    blocks, layout = blocks.as_subclass(torch.Tensor), layout.as_subclass(torch.Tensor).bool()
    cells = blocks.new_full((*layout.shape, *blocks.shape[1:]), fill)
    cells[layout] = blocks
    return cells.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def layout_of(mask: np.ndarray, p: Problem) -> torch.Tensor:
    return on_device(np.ascontiguousarray(np.broadcast_to(mask, (p.batch, *mask.shape[-2:]))))


def _operand(key: str, p: Problem) -> torch.Tensor:
    """A random operand made on the device. Indices point at stored entries."""
    count, axis = int(p.mask.sum()), axis_of(key)
    stored = (p.batch * count, p.block, p.block)
    if key == "counts":
        return torch.randint(-100, 100, stored, device=DEVICE, dtype=torch.int32)
    if axis is None:
        shape = stored if is_sparse(key) else p.dense_shape(key)
        return torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).uniform_(-1, 1)
    index = torch.randint(p.batch if axis == -3 else 2**31 - 1, stored, device=DEVICE, dtype=torch.int32)
    if axis != -3:
        choices, counts = (on_device(np.ascontiguousarray(x)) for x in p.choices(axis))
        for bits in index.view(p.batch, count, -1):
            bits.copy_(choices.gather(1, (bits // p.block % counts[:, None]).long()) * p.block + bits % p.block)
    return index


def record(name: str, operation: Operation, p: Problem, prepare: Prepare) -> None:
    @torch.no_grad()
    def measure() -> dict[str, Any]:
        torch.cuda.empty_cache()
        call = prepare(name, p, [_operand(key, p) for key in operation.operands])
        wait(call())
        return {"seconds": timing.frugal_seconds(call, wait)}

    blksprs.utils.disable_validation()
    channel.attempt(Record(work_of(name, p.block), "blksprs"), measure)
