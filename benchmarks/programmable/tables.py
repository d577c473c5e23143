"""The tables of programmable attention."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.attention.workloads import CUDNN, FLASH, FLEX, PASSES, TOKAMAX
from benchmarks.harness.markdown import Report, ms, span, table, times
from benchmarks.harness.results import JBS, PORTABLE, Comparison, Record, Results, ratio
from benchmarks.programmable.workloads import (
    ALIBI,
    BIAS,
    CAUSAL,
    DOCUMENTS,
    DROPOUT,
    FORGETTING,
    NEIGHBOURS,
    SOFT_CAP,
    TABLE,
    WORKLOADS,
)

PEERS = (FLEX, TOKAMAX, FLASH, CUDNN)
SCORES = (SOFT_CAP, ALIBI, TABLE, FORGETTING, DROPOUT, BIAS)
MASKS = (CAUSAL, DOCUMENTS, NEIGHBOURS)


def measured(results: Results, names: Iterable[str]) -> Iterator[tuple[Record, Record | None]]:
    """Each of jbs's records of those workloads, with its baseline's."""
    for name, step in itertools.product(names, PASSES):
        work = WORKLOADS[name]
        for form in work.forms:
            if form != PORTABLE and (ours := results.get(f"{name}, {step}", JBS, form)):
                yield ours, results.get(f"{work.baseline}, {step}")


def title(ours: Record) -> str:
    return f"{ours.work}, by `{ours.form}`" if ours.form else ours.work


def workloads(names: Sequence[str], baseline_title: str, results: Results) -> str:
    rows = []
    for ours, baseline in measured(results, names):
        others = [*(results.fastest(ours.work, peer) for peer in PEERS), results.get(ours.work, JBS, PORTABLE)]
        rows.append([title(ours), ms(ours), times(ratio(ours, baseline)), *(times(ratio(x, ours)) for x in others)])
    return table(["Work", "ms", baseline_title, *(f"Against {peer}" for peer in (*PEERS, PORTABLE))], rows)


def other_forms(results: Results) -> Iterator[Comparison]:
    """The peers against the forms that are not jbs's default, so that those too are searched for losses."""
    for (ours, _), peer in itertools.product(measured(results, WORKLOADS), PEERS):
        if ours.form:
            yield Comparison(ours._replace(work=title(ours)), peer, ratio(results.fastest(ours.work, peer), ours))


def headlines(results: Results) -> Iterator[tuple[str, str]]:
    speedups = span(ratio(results.get(ours.work, FLEX), ours) for ours, _ in measured(results, WORKLOADS))
    yield "Attention with score and mask functions", speedups and f"{speedups} {FLEX}"


REPORT = Report(
    {
        "programmed scores": functools.partial(workloads, SCORES, "Time over plain causal"),
        "programmed masks": functools.partial(workloads, MASKS, "Time over the built-in mask"),
    },
    headlines,
    other_forms,
)
