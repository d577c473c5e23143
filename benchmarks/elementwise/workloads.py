"""The operations that have no kernel of their own."""

from benchmarks.harness.blockwise.workloads import CASES, Operation
from benchmarks.harness.jobs import Job

OPERATIONS = {"block_norms": Operation(shared=False)}

JOBS = (Job("elementwise.with_jax.time_operation", 12, tuple((name, block) for name in OPERATIONS for block in CASES)),)
