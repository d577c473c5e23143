"""The gathers and scatters."""

import dataclasses

import numpy as np

from benchmarks.harness.blockwise.workloads import AXES, Operation, Problem, stem_of, timing_jobs

# `scatter_sum_columns` of integers, into a dynamic layout that is WIDER, and into rows that store LONGER times as much.
HARD_SCATTERS = {"scatter_int32_columns": "counts", "scatter_wide_columns": "x", "scatter_long_columns": "x"}
WIDER, LONGER = 16, 32
OPERATIONS = {
    **{f"gather_{axis}": Operation(("x", f"index_{axis}")) for axis in AXES},
    **{f"scatter_sum_{axis}": Operation(("x", f"index_{axis}")) for axis in AXES},
    **{f"scatter_set_{axis}": Operation(("x", f"distinct_{axis}"), gradient=False) for axis in AXES},
    **{name: Operation((x, "index_columns"), compared=False, blocks=(128,)) for name, x in HARD_SCATTERS.items()},
    **{f"from_targets_{axis}": Operation((f"narrow_{axis}",), gradient=False) for axis in AXES},
}


def kind_of(name: str) -> str:
    return "scatter_sum" if name in HARD_SCATTERS else stem_of(name)


def problem(name: str, block: int) -> Problem:
    """Square, but for two of the `HARD_SCATTERS`."""
    p = Problem.timed(block)
    reshape = {
        "scatter_wide_columns": lambda mask: np.kron(mask, np.arange(WIDER) == 0),
        "scatter_long_columns": lambda mask: mask.reshape(max(len(mask) // LONGER, 1), -1),
    }.get(name, lambda mask: mask)
    return dataclasses.replace(p, mask=reshape(p.mask), other=reshape(p.other))


JOBS = timing_jobs("indexing", OPERATIONS)
