"""The tables of first calls."""

from benchmarks.harness.markdown import DASH, Report, table, times
from benchmarks.harness.results import Record, Results, ratio
from benchmarks.startup.workloads import HEIGHTS, PROGRAMS, STATES, TABLES


def _seconds(records: list[Record | None]) -> list[str]:
    return [f"{record.seconds:.2f}" if record else DASH for record in records]


def first_calls(results: Results) -> str:
    found = {program: [results.get(f"{program}, {state}") for state in STATES] for program in PROGRAMS}
    rows = [[program, *_seconds(own)] for program, own in found.items() if any(own)]
    return table(["With gradients", *(f"{state[0].upper()}{state[1:]}, s" for state in STATES)], rows)


def adagrad(results: Results) -> str:
    found = {heights: [results.get(f"{tables}, {heights}") for tables in TABLES] for heights in HEIGHTS}
    rows = [[heights, *_seconds(own), times(ratio(own[1], own[0]))] for heights, own in found.items() if any(own)]
    return table(["Tables", *(f"{tables}, s" for tables in TABLES), "Ratio"], rows)


REPORT = Report({"first calls": first_calls, "compiling many tables": adagrad})
