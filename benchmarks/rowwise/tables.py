"""The tables of operations along rows."""

from functools import partial

from benchmarks.harness.blockwise.tables import against_blksprs, shares_of_a_copy
from benchmarks.harness.markdown import Report
from benchmarks.rowwise.workloads import OPERATIONS, SOFTMAX

REPORT = Report({"softmax": partial(shares_of_a_copy, SOFTMAX), "rowwise": partial(against_blksprs, OPERATIONS)})
