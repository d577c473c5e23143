"""The operations along rows."""

from benchmarks.ceilings import workloads as ceilings
from benchmarks.harness.blockwise.workloads import Operation, timing_jobs
from benchmarks.harness.jobs import Job
from benchmarks.harness.patterns import PATTERNS

EPSILON = 1e-5  # of the RMS norm that `map_rows` applies
SOFTMAX = ("softmax", "softmax, gradient")
OPERATIONS = {
    **dict.fromkeys(("row_sum", "row_max"), Operation(gradient=False)),
    **dict.fromkeys(("row_add", "row_sub"), Operation(("x", "u"), gradient=False)),
    "add_stored_dense": Operation(("x", "term"), shared=False),
    "add_stored_bias": Operation(("x", "bias"), shared=False),
    "map_rows": Operation(("x", "bias"), gib=56),
    **dict.fromkeys(("broadcast_add", "broadcast_sub"), Operation(("u", "v"), gradient=False)),
    "softmax": Operation(blocks=()),  # It is timed with its gradient, by a job of its own.
}

JOBS = (Job("rowwise.with_jax.softmax", 30, PATTERNS), *timing_jobs("rowwise", OPERATIONS), *ceilings.JOBS)
