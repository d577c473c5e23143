"""The tables of logits."""

import itertools
from collections.abc import Iterator, Sequence

from benchmarks.ceilings.tables import with_copy_rate
from benchmarks.ceilings.workloads import COPY
from benchmarks.harness.markdown import Report, against, ms, percent, table, times
from benchmarks.harness.results import Results
from benchmarks.logits.workloads import FUNCTIONS, OTHERS, PASSES, USUAL, Shape

PEERS = {
    "the best JAX": ("JAX", None),
    "`log_softmax`": ("JAX", "log_softmax"),
    "`torch.compile`": ("torch.compile", None),
}


def _table(results: Results, shapes: Sequence[Shape], functions: Sequence[str]) -> str:
    rows = []
    for shape, step, function in itertools.product(shapes, PASSES, functions):
        if ours := results.get(work := shape.work(function, step)):
            speedups = (times(results.speedup(work, *peer)) for peer in PEERS.values())
            share, memory = percent(results.share(work, COPY)), f"{ours.temporaries / shape.rows:,.0f}"
            rows.append([shape.name, f"{function}, {step}", ms(ours), share, *speedups, memory])
    return table(["Logits", "Work", "ms", "Of a copy", *(f"Against {x}" for x in PEERS), "Temporary bytes a row"], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    works = [USUAL[0].work(function, step) for function in FUNCTIONS for step in PASSES]
    peers = {"JAX": "the best plain JAX", "torch.compile": "`torch.compile`"}
    yield f"Log-probabilities and entropy over {USUAL[0].vocabulary:,} classes", against(results, works, peers)


REPORT = Report(
    {
        "logits": lambda results: with_copy_rate(results, _table(results, USUAL, list(FUNCTIONS))),
        "other logits": lambda results: _table(results, OTHERS, ["both"]),
    },
    headlines,
)
