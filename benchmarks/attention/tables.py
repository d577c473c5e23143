"""The tables of attention."""

import itertools
from collections.abc import Iterator, Sequence

from benchmarks.attention.workloads import (
    ANY_ORDER,
    BLKSPRS,
    CUDNN,
    DECODING,
    ERRORS,
    FLASH,
    FLEX,
    LONG,
    PASSES,
    SHORT_DECODING,
    TOKAMAX,
    WORKLOADS,
)
from benchmarks.ceilings.workloads import COPY
from benchmarks.harness.markdown import DASH, Report, ms, percent, span, table, teraflops, times
from benchmarks.harness.results import ALONE, JBS, PORTABLE, Results, ratio

PEERS = (FLASH, CUDNN, TOKAMAX, FLEX, BLKSPRS)


def workloads(results: Results) -> str:
    rows = []
    for work in (f"{name}, {step}" for name, step in itertools.product(WORKLOADS, PASSES)):
        if ours := results.get(work):
            speedups = [*(results.speedup(work, peer) for peer in PEERS), results.speedup(work, JBS, PORTABLE)]
            rows.append([work, ms(ours), teraflops(ours), *map(times, speedups)])
    return table(["Work", "ms", "TFLOP/s", *(f"Against {peer}" for peer in (*PEERS, PORTABLE))], rows)


def any_order(results: Results) -> str:
    rows = [
        [name, ms(ours), *(times(ratio(results.get(ours.work, library), ours)) for library in (JBS, FLASH))]
        for name in WORKLOADS
        if (ours := results.get(f"{name}, {PASSES[1]}", JBS, ANY_ORDER))
    ]
    return table(["Workload", "ms", "Against the default", f"Against {FLASH}"], rows)


def long_context(results: Results, work: str = "long context", lengths: Sequence[int] = LONG) -> str:
    rows = []
    for tokens in lengths:
        if r := results.get(f"{work}, {tokens}"):
            time, memory = r.seconds / tokens * 1e9, r.peak / tokens / 1024
            rows.append([f"{tokens:,}", ms(r, 2), f"{time:.1f}", f"{r.peak / 2**30:.2f}", f"{memory:.1f}"])
    return table(["Tokens", "ms", "ns a token", "Peak memory, GiB", "KiB a token"], rows)


def decoding(results: Results) -> str:
    rows = [
        [title, ms(r), percent(results.share(work, COPY) if r.amount else None), times(results.speedup(work, CUDNN))]
        for title, work in (("Long", DECODING), ("Short, 16 calls", SHORT_DECODING))
        if (r := results.get(work))
    ]
    return table(["Work", "ms", "Of a copy", "Against cuDNN"], rows)


def new_ids(results: Results) -> str:
    pairs = {step: (results.get(f"documents, {step}", JBS, ALONE), results.get(f"new ids, {step}")) for step in PASSES}
    rows = [
        [step, ms(fixed), ms(new), f"{new.seconds / fixed.seconds - 1:+.1%}"]
        for step, (fixed, new) in pairs.items()
        if fixed and new
    ]
    return table(["Work", "Fixed ids, ms", "New ids in each call, ms", "Change"], rows)


def errors(results: Results) -> str:
    found = {name: [results.get(f"error of {name}", library) for library in (JBS, CUDNN)] for name in ERRORS}
    rows = [[name, *(f"{r.error:.2e}" if r else DASH for r in pair)] for name, pair in found.items() if pair[0]]
    return table(["Result", "Error of jbs", "Error of cuDNN"], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    """Each pass of each workload counts against the peer that is fastest at it."""
    groups = {
        "Causal attention": ("causal", "causal 8 x 2,048", "causal 32 over 8 heads"),
        "Sliding-window attention": ("window",),
        "Attention on packed documents": ("documents",),
        "Attention on random blocks": ("random blocks of 128", "random blocks of 64"),
        "Attention with heads of 96 to 256": ("heads of 96", "heads of 192 and 128", "heads of 256"),
        "Attention on many short sequences": ("256 x 197 tokens",),
    }
    for title, names in groups.items():
        works = [f"{name}, {step}" for name in names for step in PASSES]
        best = [min(x) for work in works if (x := [(s, peer) for peer in PEERS if (s := results.speedup(work, peer))])]
        peers = " or ".join(peer for peer in PEERS if any(peer == found for _, found in best))
        yield title, peers and f"{span(speedup for speedup, _ in best)} the fastest peer, {peers}"


REPORT = Report(
    {
        "attention": workloads,
        "any order": any_order,
        "long contexts": long_context,
        "new document ids": new_ids,
        "decoding": decoding,
        "attention's errors": errors,
    },
    headlines,
)
