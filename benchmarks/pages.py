"""Fills the manual's marked tables, and draws its chart, from the results."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from benchmarks.attention import chart
from benchmarks.harness.jobs import ROOT
from benchmarks.harness.markdown import NOT_MEASURED, ms, table, times
from benchmarks.harness.results import JBS, Comparison, Results
from benchmarks.registry import FAMILIES, jobs_of, report_of

RESULTS = ROOT / "benchmarks" / "results"
_BLOCK = re.compile(r"<!-- benchmarks: (.+?) -->\n.*?<!-- /benchmarks -->", re.DOTALL)

type Run = Mapping[str, Results]


def load(folder: Path) -> dict[str, Results]:
    paths = {family: folder / f"{family}.json" for family in FAMILIES}
    return {family: Results.load(path) for family, path in paths.items() if path.exists()}


def _setup(run: Run) -> str:
    """Where and when each family was measured, and what is missing."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for family, results in run.items():
        groups.setdefault((results.device, results.date, results.commit), []).append(family)
    rows = []
    for (device, date, commit), families in groups.items():
        versions = {name: version for family in families for name, version in run[family].versions.items()}
        software = ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
        rows.append(["All" if len(groups) == 1 else ", ".join(families), device, date, f"`{commit}`", software])
    text = table(["Benchmarks", "Device", "Date", "Commit", "Versions"], rows)
    incomplete = [
        f"`{family}`"
        for family in FAMILIES
        if family not in run or any(job.name not in run[family].finished for job in jobs_of(family))
    ]
    return f"{text}\n\nSome measurements are missing in {', '.join(incomplete)}." if incomplete and run else text


def _comparisons(family: str, results: Results) -> Iterator[Comparison]:
    for ours in results.sorted_records():
        if ours.library == JBS and not ours.form and ours.seconds:
            peers = {r.library for r in results.records.values() if r.work == ours.work and r.library != JBS}
            yield from (Comparison(ours, peer, results.speedup(ours.work, peer)) for peer in sorted(peers))
    yield from report_of(family).dense_baselines(results)


def _losses(run: Run) -> str:
    """Every measurement in which a peer, or the dense operation, was faster by enough to show in two decimals."""
    rows = [
        [f"`{family}`", ours.work, ms(ours), peer, times(speedup)]
        for family, results in run.items()
        for ours, peer, speedup in _comparisons(family, results)
        if speedup and round(speedup, 2) < 1
    ]
    if run and not rows:
        return "No peer was faster in this run."
    return table(["Family", "Work", "jbs, ms", "What is faster", "Speed of jbs against it"], rows)


def headlines(run: Run) -> str:
    rows = [row for family, results in run.items() for row in report_of(family).headlines(results) if row[1]]
    devices = " or ".join(sorted({results.device for results in run.values()}))
    return table(["Work", f"Speed of jbs on one {devices}"], rows)


def tables(run: Run, families: Iterable[str] = FAMILIES) -> dict[str, str]:
    """The blocks of the performance page, by the names in their markers."""
    blocks = {"setup": _setup(run), "losses": _losses(run)}
    for family in families:
        for name, render in report_of(family).tables.items():
            blocks[name] = render(run[family]) if family in run else NOT_MEASURED
    return blocks


def _block(name: str, text: str) -> str:
    return f"<!-- benchmarks: {name} -->\n\n{text}\n\n<!-- /benchmarks -->"


def filled(page: str, blocks: Mapping[str, str]) -> str:
    """The page with each block between its markers. A block that has no markers yet gets a section at the end."""
    marked = _BLOCK.findall(page)
    if unknown := [name for name in marked if name not in blocks]:
        raise ValueError(f"no benchmark makes a table called {unknown[0]!r}")
    page = _BLOCK.sub(lambda match: _block(match[1], blocks[match[1]]), page)
    added = (f"\n## {name.capitalize()}\n\n{_block(name, blocks[name])}\n" for name in blocks if name not in marked)
    return page + "".join(added)


def rendered(run: Run) -> dict[Path, str]:
    """What each file that shows results should hold."""
    pages = {ROOT / "docs" / "performance.md": tables(run), ROOT / "README.md": {"headlines": headlines(run)}}
    files = {path: filled(path.read_text(), blocks) for path, blocks in pages.items()}
    if "attention" in run:
        files[ROOT / "docs" / "attention.svg"] = chart.svg(run["attention"])
    return files
