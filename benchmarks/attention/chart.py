"""Draws the README's chart from a benchmark's JSON. Needs Matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.attention.workloads import PASSES, WORKLOADS
from benchmarks.common import Record

COLOURS = {"jbs": "#0072b2", "cuDNN": "#e69f00", "FlexAttention": "#999999", "blksprs": "#444444"}


def draw(records: list[Record], gpu: str) -> plt.Figure:
    by_case, height = {(r.library, r.work): r for r in records}, 0.8 / len(COLOURS)
    figure, panels = plt.subplots(1, len(PASSES), figsize=(9, 5), sharex=True, sharey=True, layout="constrained")
    for panel, name in zip(panels, PASSES, strict=True):
        cases = [f"{work.name}, {name}" for work in WORKLOADS]
        for place, (library, colour) in enumerate(COLOURS.items()):
            rows = [row for row, case in enumerate(cases) if (library, case) in by_case]
            rates = [by_case["jbs", cases[row]].amount / by_case[library, cases[row]].seconds / 1e12 for row in rows]
            bars = panel.barh(np.array(rows) - 0.4 + (place + 0.5) * height, rates, height, color=colour, label=library)
            panel.bar_label(bars, fmt="%.0f", padding=2, fontsize=7)
        panel.set(title=name.capitalize(), xlabel="TFLOP/s on visible scores", xmargin=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(WORKLOADS)), [work.name for work in WORKLOADS])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.suptitle(f"Attention in bfloat16, {gpu}")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the benchmark.json of a run with the attention parts")
    parser.add_argument("picture", type=Path, help="the file to write; its suffix gives the format")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    figure = draw([Record(**fields) for fields in results["records"]], results["versions"]["GPU"])
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(args.picture)


if __name__ == "__main__":
    main()
