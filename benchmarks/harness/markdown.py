"""The pieces of the tables. Whatever was not measured is None, and is shown as a dash."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from benchmarks.harness.results import Comparison, Record, Results

DASH = "-"
NOT_MEASURED = "This was not measured."


@dataclasses.dataclass(frozen=True)
class Report:
    """How a family's results appear in the manual.

    Attributes:
        tables: The Markdown of each block of the performance page, by the name in its marker.
        headlines: Rows for the README, each a kind of work and its result.
        dense_baselines: Comparisons to search for losses, beside those between records of the same work.
    """

    tables: Mapping[str, Callable[[Results], str]]
    headlines: Callable[[Results], Iterable[tuple[str, str]]] = lambda _: ()
    dense_baselines: Callable[[Results], Iterable[Comparison]] = lambda _: ()


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Leaves out the columns that hold only dashes."""
    rows = list(rows)
    if not rows:
        return NOT_MEASURED
    kept = [column for column in range(len(header)) if any(row[column] != DASH for row in rows)]
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(line[column]) for column in kept) + " |" for line in lines)


def ms(record: Record | None, decimals: int = 3) -> str:
    return f"{record.seconds * 1e3:.{decimals}f}" if record else DASH


def teraflops(record: Record) -> str:
    return f"{record.rate / 1e12:.0f}"


def gib(size: float) -> str:
    return f"{size / 2**30:.1f}"


def mib(size: float) -> str:
    return f"{size / 2**20:,.1f}"


def times(speedup: float | None) -> str:
    return DASH if speedup is None else f"{speedup:.2f}x"


def percent(share: float | None) -> str:
    return DASH if share is None else f"{share:.0%}"


def span(values: Iterable[float | None], show: Callable[[float], str] = times) -> str:
    """From the least to the greatest, or nothing if there are none."""
    known = [value for value in values if value is not None]
    return " to ".join(dict.fromkeys((show(min(known)), show(max(known))))) if known else ""


def against(results: Results, works: Sequence[str], peers: Mapping[str, str]) -> str:
    """The range of jbs's speedups over each library, under the name that a reader knows it by."""
    spans = {name: span(results.speedup(work, library) for work in works) for library, name in peers.items()}
    return "; ".join(f"{text} {name}" for name, text in spans.items() if text)
