"""Times jbs's rearranging operations."""

import jbs
from benchmarks.harness.blockwise.with_jax import Function, record
from benchmarks.harness.blockwise.workloads import Problem, axis_of, stem_of
from benchmarks.rearrange.workloads import OPERATIONS


def function(name: str, p: Problem) -> Function:
    layout, other = (jbs.Layout.from_mask(mask, p.block) for mask in (p.mask, p.other))
    axis, finer, coarser = axis_of(name), layout.with_block(p.block // 2), layout.with_block(p.block * 2)
    pairs = layout.reshape_batch((p.batch // 2, 2)) if layout.batch_shape else layout
    return {
        "tile": lambda x: jbs.tile(x, (2, 1, 1) if axis == -3 else (1, 1, 2)),
        "repeat": lambda x: jbs.repeat(x, 2, axis),
        "split": lambda x: jbs.split(x, 2),
        "merge": lambda x: jbs.merge(jbs.BlockSparse(x.blocks.reshape(-1, 2, *x.blocks.shape[1:]), pairs)),
        "relayout_finer": lambda x: jbs.relayout(x, finer),
        "relayout_coarser": lambda x: jbs.relayout(x, coarser),
        "relayout_pattern": lambda x: jbs.relayout(x, other),
    }[stem_of(name)]


def time_operation(name: str, block: int) -> None:
    p = Problem.timed(block)
    read = {0: (p.mask & p.other).sum() / p.mask.sum()} if name == "relayout_pattern" else {}
    record(name, OPERATIONS[name], p, function(name, p), read)
