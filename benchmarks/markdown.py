"""Pieces of the reports. A figure that misses its target is set in bold."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.common import Record


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def judged(text: str, is_met: bool) -> str:
    return text if is_met else f"**{text}**"


def fastest(records: Iterable[Record], library: str, work: str) -> Record | None:
    """The best of a library's forms."""
    forms = (r for r in records if r.work == work and r.library.startswith(library))
    return min(forms, key=lambda r: r.seconds, default=None)


def speedup(ours: Record, theirs: Record | None, target: float) -> str:
    if theirs is None:
        return "-"
    return judged(f"{theirs.seconds / ours.seconds:.2f}x", theirs.seconds >= target * ours.seconds)
