"""The tables of attention."""

import itertools
from collections.abc import Iterator

from benchmarks.attention.workloads import ANY_ORDER, DECODING, ERRORS, LONG, PASSES, WORKLOADS
from benchmarks.ceilings.workloads import COPY
from benchmarks.harness.markdown import DASH, Report, against, ms, percent, table, teraflops, times
from benchmarks.harness.results import JBS, PORTABLE, Results, ratio

PEERS = ("cuDNN", "FlexAttention", "blksprs")


def workloads(results: Results) -> str:
    rows = []
    for name, step, form in itertools.product(WORKLOADS, PASSES, ("", ANY_ORDER)):
        if ours := results.get(f"{name}, {step}", JBS, form):
            others = [*(results.get(ours.work, peer) for peer in PEERS), results.get(ours.work, JBS, PORTABLE)]
            title = f"{ours.work}, `{form}`" if form else ours.work
            rows.append([title, ms(ours), teraflops(ours), *(times(ratio(other, ours)) for other in others)])
    return table(["Work", "ms", "TFLOP/s", *(f"Against {peer}" for peer in (*PEERS, PORTABLE))], rows)


def long_context(results: Results) -> str:
    rows = []
    for tokens in LONG:
        if r := results.get(f"long context, {tokens}"):
            time, memory = r.seconds / tokens * 1e9, r.peak / tokens / 1024
            rows.append([f"{tokens:,}", ms(r, 2), f"{time:.1f}", f"{r.peak / 2**30:.2f}", f"{memory:.1f}"])
    return table(["Tokens", "ms", "ns a token", "Peak memory, GiB", "KiB a token"], rows)


def decoding(results: Results) -> str:
    rows = [["Decoding", ms(r), percent(results.share(DECODING, COPY))] for r in results.forms(DECODING, JBS)]
    return table(["Work", "ms", "Of a copy"], rows)


def new_ids(results: Results) -> str:
    pairs = {step: [results.get(f"{work}, {step}") for work in ("documents", "new ids")] for step in PASSES}
    rows = [
        [step, ms(fixed), ms(new), f"{new.seconds / fixed.seconds - 1:+.1%}"]
        for step, (fixed, new) in pairs.items()
        if fixed and new
    ]
    return table(["Work", "Fixed ids, ms", "New ids in each call, ms", "Change"], rows)


def errors(results: Results) -> str:
    found = {name: [results.get(f"error of {name}", library) for library in (JBS, "cuDNN")] for name in ERRORS}
    rows = [[name, *(f"{r.error:.2e}" if r else DASH for r in pair)] for name, pair in found.items() if pair[0]]
    return table(["Result", "Error of jbs", "Error of cuDNN"], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    groups = {
        "Causal and sliding-window attention": ("causal", "window"),
        "Attention on packed documents and random blocks": ("documents", "random blocks"),
    }
    for title, kinds in groups.items():
        works = [f"{name}, {step}" for name, work in WORKLOADS.items() if work.kind in kinds for step in PASSES]
        yield title, against(results, works, {peer: peer for peer in PEERS[:2]})


REPORT = Report(
    {
        "attention": workloads,
        "long contexts": long_context,
        "new document ids": new_ids,
        "decoding": decoding,
        "attention's errors": errors,
    },
    headlines,
)
