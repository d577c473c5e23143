"""Draws the README's chart. It writes the SVG itself, so that the same results always give the same file."""

from html import escape

from benchmarks.attention.workloads import BLKSPRS, CUDNN, FLASH, FLEX, PASSES, TOKAMAX, WORKLOADS
from benchmarks.harness.results import JBS, Results

COLOURS = {JBS: "#0072b2", FLASH: "#cc79a7", CUDNN: "#e69f00", TOKAMAX: "#009e73", FLEX: "#999999", BLKSPRS: "#444444"}
# In pixels: the margins, a panel's width with the room for its figures, and the heights of a bar and of a workload.
LEFT, TOP, BOTTOM, PANEL, FIGURES, BAR, ROW = 170, 66, 44, 350, 50, 10, 70


def _text(x: float, y: float, words: str, size: int = 13, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-size="{size}" text-anchor="{anchor}">{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{height:.0f}" fill="{colour}"/>'


def _rates(results: Results, work: str) -> dict[str, float]:
    """The TFLOP/s of each library that has done the work."""
    found = {
        library: record
        for library in COLOURS
        if (record := results.fastest(work, library) if library != JBS else results.get(work))
    }
    return {library: found[JBS].amount / r.seconds / 1e12 for library, r in found.items()} if JBS in found else {}


def svg(results: Results) -> str:
    rates = {(name, step): _rates(results, f"{name}, {step}") for name in WORKLOADS for step in PASSES}
    scale = (PANEL - FIGURES) / max((rate for own in rates.values() for rate in own.values()), default=1)
    width, height = LEFT + len(PASSES) * PANEL, TOP + len(WORKLOADS) * ROW + BOTTOM
    title = f"Attention in bfloat16 on one {results.device}: TFLOP/s on visible scores"
    shapes = [_box(0, 0, width, height, "#ffffff"), _text(width / 2, 26, title, 16, "middle")]
    shapes += [_text(LEFT - 10, TOP + (row + 0.5) * ROW, name, anchor="end") for row, name in enumerate(WORKLOADS)]
    for panel, step in enumerate(PASSES):
        x = LEFT + panel * PANEL
        shapes += [_text(x, TOP - 12, step.capitalize(), 14), _box(x - 1, TOP - 4, 1, len(WORKLOADS) * ROW, "#000000")]
        for row, name in enumerate(WORKLOADS):
            own = rates[name, step]
            for position, (library, rate) in enumerate(own.items()):
                y = TOP + row * ROW + (position + (len(COLOURS) - len(own)) / 2) * BAR
                shapes.append(_box(x, y, rate * scale, BAR - 1, COLOURS[library]))
                shapes.append(_text(x + rate * scale + 4, y + BAR - 1, f"{rate:.0f}", 10))
    for position, library in enumerate(x for x in COLOURS if any(x in own for own in rates.values())):
        x, y = 20 + position * 142, height - BOTTOM / 2
        shapes += [_box(x, y - BAR + 1, 20, BAR, COLOURS[library]), _text(x + 26, y, library)]
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">', *shapes, "</svg>\n"])
