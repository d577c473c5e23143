"""The sentences that give a table's ceiling."""

from benchmarks.ceilings.workloads import COPY, DENSE_PRODUCT
from benchmarks.harness.markdown import NOT_MEASURED
from benchmarks.harness.results import Results


def with_copy_rate(results: Results, table: str) -> str:
    rate = results.ceiling(COPY)
    return f"{table}\n\nA device copy moved {rate / 1e9:,.0f} GB/s." if rate and table != NOT_MEASURED else table


def with_cublas_rate(results: Results, table: str) -> str:
    rate = results.ceiling(DENSE_PRODUCT)
    return f"{table}\n\ncuBLAS reached {rate / 1e12:.0f} TFLOP/s." if rate and table != NOT_MEASURED else table
