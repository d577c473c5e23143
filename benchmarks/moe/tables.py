"""The tables of the mixture-of-experts layer."""

import itertools
from collections.abc import Iterator

from benchmarks.attention.workloads import PASSES
from benchmarks.ceilings.tables import with_copy_rate
from benchmarks.ceilings.workloads import COPY
from benchmarks.harness.markdown import DASH, Report, against, mib, ms, percent, table, teraflops, times
from benchmarks.harness.results import Results, ratio
from benchmarks.moe.workloads import DECODING, EVEN, ROUTINGS, SONIC, work_of

CASES = list(itertools.product(ROUTINGS, PASSES))


def layer(results: Results) -> str:
    rows = []
    for routing, step in CASES:
        work, tuned = (work_of(routing, step, is_tuned) for is_tuned in (False, True))
        if ours := results.get(work) or results.get(tuned):
            even = results.get(work_of(EVEN, step, ours.work == tuned))
            theirs = results.get(ours.work, SONIC)
            speedups = (times(results.speedup(name, SONIC)) for name in (work, tuned))
            over_even = DASH if routing == EVEN else times(ratio(ours, even))
            memory = mib(ours.temporaries), mib(theirs.temporaries) if theirs else DASH
            rows.append([work, ms(ours, 2), teraflops(ours), *speedups, over_even, *memory])
    speeds = ["ms", "TFLOP/s", f"Against {SONIC}, untuned", f"Against {SONIC}, autotuned", "Time over even routing"]
    return table(["Work", *speeds, "Temporaries, MiB", f"{SONIC}'s, MiB"], rows)


def decoding(results: Results) -> str:
    rows = [
        [DECODING, ms(ours), f"{ours.rate / 1e9:,.0f}", percent(results.share(DECODING, COPY))]
        for ours in filter(None, [results.get(DECODING)])
    ]
    return with_copy_rate(results, table(["Work", "ms", "GB/s", "Of a copy"], rows))


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    tuned, untuned = ([work_of(*case, is_tuned) for case in CASES] for is_tuned in (True, False))
    text = against(results, tuned, {SONIC: SONIC}) or against(results, untuned, {SONIC: f"{SONIC} without autotuning"})
    yield "A mixture-of-experts layer, with its router", text


REPORT = Report({"moe layer": layer, "moe decoding": decoding}, headlines)
