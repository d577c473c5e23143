"""The tables of the benchmark of experts and Flax models."""

import itertools

from benchmarks.common import Record
from benchmarks.markdown import fastest, speedup, table
from benchmarks.models.workloads import GROUPS, LINEAR, PASSES, TRANSFORMER, TRANSFORMER_HEADS, name


class ModelsReport:
    def __init__(self, records: list[Record]) -> None:
        self.records = records

    def experts(self) -> str:
        rows = []
        for work in itertools.starmap(name, itertools.product(GROUPS, PASSES)):
            libraries = ("jbs", "portable", "torch", "JAX", "JAX, default")
            ours, portable, torch, best, default = (fastest(self.records, x, work) for x in libraries)
            times = f"{ours.seconds * 1e3:.3f}", f"{ours.rate / 1e12:.0f}", f"{portable.seconds * 1e3:.3f}"
            of_best = "-" if best is None else f"{speedup(ours, best, 0)} ({best.library.removeprefix('JAX, ')})"
            ratios = speedup(ours, torch, 0.9), of_best, speedup(ours, default, 0)
            rows.append([work.removeprefix("ragged_dot, "), *times, *ratios])
        against = ["Against `_grouped_mm`", "Against `lax.ragged_dot`, best flags", "Default flags"]
        return table(["Groups", "ms", "TFLOP/s", "Portable, ms", *against], rows)

    def linear(self) -> str:
        ours, theirs = (fastest(self.records, library, LINEAR) for library in ("jbs", "Flax"))
        return f"{LINEAR}: {ours.seconds * 1e3:.3f} ms, {speedup(ours, theirs, 2.8)} `nnx.Linear`."

    def transformer(self) -> str:
        rows = []
        for heads in TRANSFORMER_HEADS:
            forms = {r.library: r for r in self.records if r.work == f"{TRANSFORMER}, {heads}"}
            for r in forms.values():
                ours = forms["jbs" + "".join(r.library.partition(", layers")[1:])]  # with its layers run alike
                ratio = "" if r is ours else speedup(ours, r, 5)
                rows.append([heads, r.library, f"{r.seconds * 1e3:.1f}", ratio, f"{r.peak / 2**30:.1f}"])
        return table(["Heads", "Attention", "ms a step", "jbs against it", "Peak memory, GiB"], rows)

    def markdown(self) -> str:
        return "\n\n".join(["### Experts and Flax models", self.experts(), self.linear(), self.transformer()])
