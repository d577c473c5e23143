"""The tables of selected attention."""

import functools
import itertools
from collections.abc import Iterator

from benchmarks.attention.tables import long_context
from benchmarks.attention.workloads import PASSES
from benchmarks.harness.markdown import DASH, Report, against, mib, ms, table, teraflops, times
from benchmarks.harness.results import JBS, Comparison, Results
from benchmarks.selected.workloads import DECODED, DENSE, FLA, LAYER, LONG, NSA, SCORERS, WORKLOADS

WORKS = [f"{name}, {step}" for name, step in itertools.product((*WORKLOADS, LAYER), PASSES)]


def workloads(results: Results) -> str:
    rows = [
        [
            work,
            ms(ours, 2),
            teraflops(ours) if ours.amount else DASH,
            times(results.speedup(work, FLA)),
            times(results.speedup(work, JBS, DENSE)),
        ]
        for work in WORKS
        if (ours := results.get(work))
    ]
    return table(["Work", "ms", "TFLOP/s", f"Against {FLA}", "Against dense"], rows)


def top_keys(results: Results) -> str:
    rows = [[name, ms(r, 2), mib(r.temporaries)] for name in SCORERS if (r := results.get(f"top keys, {name}"))]
    return table(["Scorer", "ms", "Temporaries, MiB"], rows)


def decoding(results: Results) -> str:
    rows = [[name, ms(r), f"{r.rate / 1e9:,.0f}"] for name in DECODED if (r := results.get(f"decoding, {name}"))]
    return table(["Workload", "ms", "GB/s"], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    yield "NSA's attention to selected blocks", against(results, [f"{NSA}, {step}" for step in PASSES], {FLA: FLA})
    speedup = results.speedup(f"{LAYER}, {PASSES[1]}", JBS, DENSE)
    title = "A whole NSA layer's attention on 65,536 tokens, with gradients"
    yield title, f"{times(speedup)} jbs's dense causal attention" if speedup else ""


def dense_baselines(results: Results) -> Iterator[Comparison]:
    for ours in filter(None, map(results.get, WORKS)):
        yield Comparison(ours, "dense attention", results.speedup(ours.work, JBS, DENSE))


REPORT = Report(
    {
        "selected attention": workloads,
        "long selections": functools.partial(long_context, work="long sequence", lengths=LONG),
        "top keys": top_keys,
        "selected decoding": decoding,
    },
    headlines,
    dense_baselines,
)
