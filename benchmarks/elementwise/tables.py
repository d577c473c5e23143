"""The table of these operations."""

from functools import partial

from benchmarks.elementwise.workloads import OPERATIONS
from benchmarks.harness.blockwise.tables import against_blksprs
from benchmarks.harness.markdown import Report

REPORT = Report({"elementwise": partial(against_blksprs, OPERATIONS)})
