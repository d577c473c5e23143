"""The table of these operations."""

from functools import partial

from benchmarks.harness.blockwise.tables import against_blksprs
from benchmarks.harness.markdown import Report
from benchmarks.rearrange.workloads import OPERATIONS

REPORT = Report({"rearrange": partial(against_blksprs, OPERATIONS)})
