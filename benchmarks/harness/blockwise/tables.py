"""The tables of memory-bound operations."""

from collections.abc import Mapping, Sequence

from benchmarks.ceilings.tables import with_copy_rate
from benchmarks.ceilings.workloads import COPY
from benchmarks.harness.blockwise.workloads import CASES, Operation, work_of
from benchmarks.harness.markdown import ms, percent, table, times
from benchmarks.harness.patterns import PATTERNS, on_pattern
from benchmarks.harness.results import Results

_MOST_DRIFT = 1.1  # between the slowest and the fastest copy


def against_blksprs(operations: Mapping[str, Operation], results: Results) -> str:
    def cells(work: str) -> list[str]:
        return [ms(results.get(work)), times(results.speedup(work, "blksprs")), percent(results.share(work, COPY))]

    works = {name: [work_of(name, block) for block in CASES] for name, own in operations.items() if own.blocks}
    rows = [
        [f"`{name}`", *(cell for work in own for cell in cells(work))]
        for name, own in works.items()
        if any(map(results.get, own))
    ]
    titles = [(f"{share:.0%} of {block}: ms", "Against blksprs", "Of a copy") for block, (share, _) in CASES.items()]
    text = with_copy_rate(results, table(["Operation", *(title for case in titles for title in case)], rows))
    rates = [copy.rate for copy in results.forms(COPY, "JAX")]
    if rates and (drift := max(rates) / min(rates)) > _MOST_DRIFT:
        text += f"\n\nOne copy took {drift:.1f} times as long as another, so something else was using the GPU."
    return text


def shares_of_a_copy(names: Sequence[str], results: Results) -> str:
    shares = {name: [results.share(on_pattern(name, *pattern), COPY) for pattern in PATTERNS] for name in names}
    rows = [[name, *map(percent, own)] for name, own in shares.items() if any(own)]
    return with_copy_rate(results, table(["Work", *(f"{share:.0%} of {block}" for block, share in PATTERNS)], rows))
