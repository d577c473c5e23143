"""Times the operations that have no kernel of their own."""

import jbs
from benchmarks.elementwise.workloads import OPERATIONS
from benchmarks.harness.blockwise.with_jax import record
from benchmarks.harness.blockwise.workloads import Problem


def time_operation(name: str, block: int) -> None:
    record(name, OPERATIONS[name], Problem.timed(block), getattr(jbs, name))
