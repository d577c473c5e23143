"""The tables of the fused output layer."""

from collections.abc import Iterator

from benchmarks.harness.markdown import DASH, Report, against, mib, ms, table, teraflops, times
from benchmarks.harness.results import JBS, Comparison, Record, Results, ratio
from benchmarks.output_layer.workloads import (
    HALF,
    LIGER,
    LOG_PROBS,
    LONG_LOG_PROBS,
    LONG_TOKENS,
    LOSSES,
    QUACK,
    TIED,
    TOKENS,
    UNFUSED,
    WIDTH,
)

WORKS = (*LOSSES, LOG_PROBS)
PEERS = (QUACK, LIGER)
_WEIGHTS = {"": "`[D, V]`", TIED: "`[V, D]`"}


def speed(results: Results) -> str:
    rows = [
        [
            work,
            weight,
            ms(ours, 2),
            teraflops(ours),
            *(times(ratio(results.fastest(work, peer), ours)) for peer in PEERS),
            times(ratio(results.get(work, JBS, UNFUSED), ours)),
        ]
        for work in WORKS
        for form, weight in _WEIGHTS.items()
        if (ours := results.get(work, JBS, form))
    ]
    return table(["Work", "Weight", "ms", "TFLOP/s", *(f"Against {name}" for name in (*PEERS, UNFUSED))], rows)


def ignored_labels(results: Results) -> str:
    rows = [
        [work, ms(results.get(work), 2), ms(half, 2), times(ratio(results.get(work), half))]
        for work in WORKS
        if (half := results.get(work, JBS, HALF))
    ]
    return table(["Work", "All labelled, ms", "Half ignored, ms", "Speedup"], rows)


def _temporaries(record: Record | None) -> str:
    return mib(record.temporaries) if record else DASH


def memory(results: Results) -> str:
    """A peer's temporaries are those of its fastest form."""
    rows = [
        [
            work,
            mib(2 * WIDTH * (LONG_TOKENS if work == LONG_LOG_PROBS else TOKENS)),
            *(_temporaries(results.get(work, JBS, form)) for form in ("", TIED, UNFUSED)),
            *(_temporaries(results.fastest(work, peer)) for peer in PEERS),
        ]
        for work in (*WORKS, LONG_LOG_PROBS)
        if results.get(work)
    ]
    columns = ["Size of `hidden`", JBS, f"With a {_WEIGHTS[TIED]} weight", "Unfused", *PEERS]
    return table(["Work", *(f"{name}, MiB" for name in columns)], rows)


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    title = "The output layer and its cross-entropy, with gradients"
    yield title, against(results, [LOSSES[1]], {peer: peer for peer in PEERS})


def dense_baselines(results: Results) -> Iterator[Comparison]:
    for ours in filter(None, map(results.get, WORKS)):
        yield Comparison(ours, "the unfused form", results.speedup(ours.work, JBS, UNFUSED))


REPORT = Report(
    {"output layer": speed, "ignored labels": ignored_labels, "output layer memory": memory}, headlines, dense_baselines
)
