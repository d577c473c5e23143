"""The table of conversions."""

from functools import partial

from benchmarks.convert.workloads import CONVERSIONS
from benchmarks.harness.blockwise.tables import shares_of_a_copy
from benchmarks.harness.markdown import Report

REPORT = Report({"convert": partial(shares_of_a_copy, CONVERSIONS)})
