"""The table of MX4 conversions."""

from benchmarks.ceilings.tables import with_copy_rate
from benchmarks.ceilings.workloads import COPY
from benchmarks.harness.markdown import Report, ms, percent, table
from benchmarks.harness.results import Results
from benchmarks.quantize.workloads import DTYPES


def conversions(results: Results) -> str:
    found = [results.get(f"{name}, {dtype}") for name in ("quantize", "dequantize") for dtype in DTYPES]
    rows = [[r.work, ms(r), percent(results.share(r.work, COPY))] for r in found if r]
    return with_copy_rate(results, table(["Work", "ms", "Of a copy"], rows))


REPORT = Report({"quantize": conversions})
