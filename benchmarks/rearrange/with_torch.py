"""Times blksprs's rearranging operations."""

from collections.abc import Callable
from typing import Any

from blksprs import ops

from benchmarks.harness.blockwise.with_torch import layout_of, record
from benchmarks.harness.blockwise.workloads import Problem, axis_of, expanded, stem_of
from benchmarks.harness.with_torch import Tensors
from benchmarks.rearrange.workloads import OPERATIONS


def prepare(name: str, p: Problem, args: Tensors) -> Callable[[], Any]:
    (x,), block, cached = args, p.block, {"layout_cache": {}}
    layout, other, finer = (layout_of(mask, p) for mask in (p.mask, p.other, expanded(p.mask, 2)))
    repeats = (2, 1, 1) if axis_of(name) == -3 else (1, 1, 2)
    return {
        "tile": lambda: ops.repeat(x, layout, repeats, block, **cached),
        "repeat": lambda: ops.repeat_interleave(x, layout, 2, block, **cached),
        "split": lambda: ops.split(x, layout, 2, 2, block, **cached),
        "merge": lambda: ops.merge(x, layout, 2, 2, block, **cached),
        "relayout_finer": lambda: ops.adapt_layout(x, layout, block, block // 2, finer),
        "relayout_coarser": lambda: ops.adapt_layout(x, layout, block, block * 2),
        "relayout_pattern": lambda: ops.adapt_layout(x, layout, block, block, other),
    }[stem_of(name)]


def time_operation(name: str, block: int) -> None:
    record(name, OPERATIONS[name], Problem.timed(block), prepare)
