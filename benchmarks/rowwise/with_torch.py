"""Times blksprs's operations along rows."""

from collections.abc import Callable
from typing import Any

import torch
from blksprs import ops, utils

from benchmarks.harness.blockwise.with_torch import layout_of, record
from benchmarks.harness.blockwise.workloads import Problem
from benchmarks.harness.with_torch import Tensors
from benchmarks.rowwise.workloads import EPSILON, OPERATIONS


def prepare(name: str, p: Problem, args: Tensors) -> Callable[[], Any]:
    (x, y, *_), layout, block = [*args, None], layout_of(p.mask, p), p.block
    if name in ("row_add", "row_sub"):
        y = y.reshape(p.batch, -1, block, 1)[layout.any(-1)].contiguous()

    def norm(rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(rows, (p.size,), y, EPSILON)

    return {
        "softmax": lambda: (ops.softmax(x, layout, block), layout),
        "row_sum": lambda: ops.misc.row_wise_sum(x, layout, block, True),
        "row_max": lambda: ops.misc.row_wise_max(x, layout, block, True),
        "row_add": lambda: (ops.misc.row_wise_add(x, layout, y, block), layout),
        "row_sub": lambda: (ops.misc.row_wise_sub(x, layout, y, block), layout),
        "map_rows": lambda: (utils.apply_torch_normalisation(x, layout, block, norm), layout),
        "broadcast_add": lambda: (ops.misc.broadcast_add(x, y, layout, block), layout),
        "broadcast_sub": lambda: (ops.misc.broadcast_sub(x, y, layout, block), layout),
    }[name]


def time_operation(name: str, block: int) -> None:
    record(name, OPERATIONS[name], Problem.timed(block), prepare)
