"""The tables of Flax models."""

from collections.abc import Iterator

from benchmarks.harness.markdown import DASH, Report, against, gib, ms, table, times
from benchmarks.harness.results import JBS, Results
from benchmarks.models.workloads import COMPARED, LINEAR, SCANNED


def sparse_linear(results: Results) -> str:
    rows = [[r.work, ms(r), times(results.speedup(LINEAR, "nnx.Linear"))] for r in results.forms(LINEAR, JBS)]
    return table(["Work", "ms", "Against `nnx.Linear`"], rows)


def transformer(results: Results) -> str:
    rows = []
    for variant in COMPARED:
        if r := results.records.get(variant.label.key):
            speedup = None if r.library == JBS else results.speedup(r.work, r.library)
            rows.append([variant.heads, r.library, ms(r, 1), times(speedup), gib(r.peak)])
    return table(["Heads", "Attention", "ms a step", "Speed of jbs against it", "Peak memory, GiB"], rows)


def scanning(results: Results) -> str:
    rows = []
    for variant in SCANNED:
        pair = [results.records.get(variant._replace(scans=scans).label.key) for scans in (False, True)]
        if any(pair):
            figures = [*(ms(r, 1) for r in pair), *(gib(r.peak) if r else DASH for r in pair)]
            layers = (
                "checkpointed" if variant.checkpoints else "plain"
            ) + ", saving attention" * variant.saves_attention
            rows.append([variant.attention, layers, *figures])
    return table(["Attention", "Layers", "Unrolled, ms", "Scanned, ms", "Unrolled, GiB", "Scanned, GiB"], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    yield "`SparseLinear` with a quarter of its blocks", against(results, [LINEAR], {"nnx.Linear": "`nnx.Linear`"})


REPORT = Report({"SparseLinear": sparse_linear, "transformer": transformer, "scanning": scanning}, headlines)
