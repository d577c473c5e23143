"""The tables of building layouts."""

from benchmarks.harness.markdown import Report, ms, table
from benchmarks.harness.results import Results
from benchmarks.layouts.workloads import BUILDERS, REBUILT, STATIC


def builds(results: Results) -> str:
    return table(["Built with", "ms"], [[f"`{r.work}`", ms(r, 0)] for r in map(results.get, BUILDERS) if r])


def rebuilds(results: Results) -> str:
    static, rebuilt = results.get(STATIC), results.get(REBUILT)
    rows = [[ms(static), ms(rebuilt), f"{rebuilt.seconds / static.seconds - 1:+.1%}"]] if static and rebuilt else []
    return table(["Static layout, ms", "Rebuilt in each call, ms", "Change"], rows)


REPORT = Report({"static layouts": builds, "rebuilt layouts": rebuilds})
