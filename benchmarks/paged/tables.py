"""The tables of paged attention."""

from collections.abc import Iterator

from benchmarks.attention.workloads import FLASH
from benchmarks.ceilings.tables import with_copy_rate
from benchmarks.ceilings.workloads import COPY
from benchmarks.harness.markdown import DASH, Report, mib, ms, percent, span, table, teraflops, times
from benchmarks.harness.results import JBS, Results, ratio
from benchmarks.paged.workloads import (
    APPEND,
    CHUNKS,
    CONTIGUOUS,
    FLOAT8,
    LONG,
    MIXED,
    MLA,
    PREFILL,
    RAGGED,
    WORKLOADS,
)


def against_flash(results: Results, work: str) -> float | None:
    """Long decoding counts against FlashAttention-4's best time with any page size."""
    alike = LONG.values() if work in LONG.values() else (work,)
    theirs = [record for name in alike for record in results.forms(name, FLASH)]
    return ratio(min(theirs, key=lambda record: record.seconds, default=None), results.get(work))


def decoding(results: Results) -> str:
    rows = [
        [
            work,
            ms(ours),
            percent(results.share(work, COPY)),
            times(against_flash(results, work)),
            times(ratio(results.get(LONG[16]), ours)) if work == FLOAT8 else DASH,
        ]
        for work in (*LONG.values(), FLOAT8, RAGGED, MLA[16])
        if (ours := results.get(work))
    ]
    return with_copy_rate(results, table(["Work", "ms", "Of a copy", f"Against {FLASH}", "Against bfloat16"], rows))


def time_over_parts(results: Results) -> float | None:
    mixed, chunks, ragged = map(results.get, (MIXED, CHUNKS, RAGGED))
    if not (mixed and chunks and ragged):
        return None
    return mixed.seconds / (chunks.seconds + len(WORKLOADS[MIXED].calls) * ragged.seconds)


def prefill(results: Results) -> str:
    rows = [
        [
            work,
            ms(ours),
            DASH if work == MIXED else teraflops(ours),
            times(against_flash(results, work)),
            times(results.speedup(work, JBS, CONTIGUOUS)),
            times(time_over_parts(results)) if work == MIXED else DASH,
        ]
        for work in (PREFILL, CHUNKS, MIXED, MLA[128])
        if (ours := results.get(work))
    ]
    return table(["Work", "ms", "TFLOP/s", f"Against {FLASH}", "Against contiguous", "Time over its parts"], rows)


def append(results: Results) -> str:
    rows = [[ms(ours), mib(ours.temporaries), mib(ours.peak)] for ours in filter(None, [results.get(APPEND)])]
    return table(["ms", "Temporaries, MiB", "Peak memory, MiB"], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    groups = {"Decoding from a paged KV cache": (*LONG.values(), RAGGED), "Prefill from one": (PREFILL, CHUNKS, MIXED)}
    for title, works in groups.items():
        speedups = span(against_flash(results, work) for work in works)
        yield title, speedups and f"{speedups} {FLASH}"


REPORT = Report({"paged decoding": decoding, "paged prefill": prefill, "append": append}, headlines)
