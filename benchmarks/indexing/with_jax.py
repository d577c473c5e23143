"""Times jbs's gathers and scatters."""

import math

import numpy as np

import jbs
from benchmarks.harness.blockwise.with_jax import Function, record
from benchmarks.harness.blockwise.workloads import Problem, axis_of
from benchmarks.indexing.workloads import OPERATIONS, kind_of, problem


def function(name: str, p: Problem) -> Function:
    axis, layout = axis_of(name), jbs.Layout.from_mask(p.mask, p.block)
    target, capacity = layout, math.prod(layout.grid) if layout.batch_shape else layout.capacity
    if axis == -3:  # Along the batch, the number of matrices to scatter into is that of the layout.
        target = jbs.Layout.from_mask(np.broadcast_to(p.mask, (p.batch, *layout.grid)), p.block)
    if name == "scatter_wide_columns":
        target = layout.with_capacity(layout.capacity)
    return {
        "gather": lambda x, index: jbs.gather(x, index, axis),
        "scatter_sum": lambda x, index: jbs.scatter(x, index, axis, target, reduce="sum"),
        "scatter_set": lambda x, index: jbs.scatter(x, index, axis, target, reduce="set"),
        "from_targets": lambda index: jbs.layouts.from_targets(index, axis, p.shape, capacity=capacity),
    }[kind_of(name)]


def time_operation(name: str, block: int) -> None:
    p = problem(name, block)
    record(name, OPERATIONS[name], p, function(name, p))
