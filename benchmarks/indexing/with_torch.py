"""Times blksprs's gathers and scatters."""

from collections.abc import Callable
from typing import Any

import torch
from blksprs import layouting, ops

from benchmarks.harness.blockwise.with_torch import layout_of, record
from benchmarks.harness.blockwise.workloads import Problem, axis_of
from benchmarks.harness.with_torch import Tensors
from benchmarks.indexing.workloads import OPERATIONS, kind_of, problem


def prepare(name: str, p: Problem, args: Tensors) -> Callable[[], Any]:
    x, index, layout, block = args[0], args[-1], layout_of(p.mask, p), p.block
    dim, cached = axis_of(name) % 3, {"layout_cache": {}}
    return {
        "gather": lambda: (ops.gather(x, layout, dim, index, layout, block, **cached), layout),
        "scatter_sum": lambda: (ops.scatter_reduce(x, layout, dim, index, layout, block, "sum", **cached), layout),
        "scatter_set": lambda: (ops.scatter(x, layout, dim, index, layout, block, **cached), layout),
        "from_targets": lambda: layouting.build_distribution_layout(index, layout, dim, torch.Size(p.shape), block),
    }[kind_of(name)]


def time_operation(name: str, block: int) -> None:
    record(name, OPERATIONS[name], problem(name, block), prepare)
